import array
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from conftest import eventually, fails, results

import coterie

LARGE = 1 << 18
DTYPES = [*"? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split(), ml_dtypes.bfloat16]


def layouts(size):
    base = np.arange(6 * size, dtype=np.float32).reshape(6, size)
    unaligned = np.zeros(base.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(base.shape)
    unaligned[...] = base
    return [
        base.copy(),
        base.copy()[::2, ::-1],
        base.T.copy().T,
        base.astype(">f4"),
        unaligned,
        base[:0],
        np.array(3.0),
    ]


def assert_same(got, expected):
    assert type(got) is np.ndarray and got.shape == expected.shape and got.dtype.name == expected.dtype.name
    assert got.dtype.isnative and (got == expected).all()


@pytest.mark.parametrize("size", [2, LARGE])
def test_every_layout_crosses_as_it_is_or_lent(cluster, transport, size):
    device = cluster(transport=transport)[0].device("/job:worker")
    for given in [*layouts(size), np.broadcast_to(np.arange(size), (3, size)), np.zeros((0, 3), np.int8)]:
        for form in (given, coterie.lend(given)):
            got = device.put(form).fetch()
            assert_same(got, given)
            assert got.flags.writeable


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_is_what_the_kernels_take_it_for(cluster, dtype):
    device = cluster()[0].device("/job:worker")
    given = np.array([0, 1, 100]).astype(dtype)
    assert_same(device.put(given).fetch(), given)
    assert_same(device.run("Cast", given, dtype=np.float64).fetch(), given.astype(np.float64))


def test_whatever_has_dlpack_or_a_buffer_is_an_array(cluster):
    device = cluster()[0].device("/job:worker")
    for given, expected in [
        (torch.arange(6).view(2, 3).T, np.arange(6).reshape(2, 3).T),
        (torch.tensor([1.5, 2, 3], dtype=torch.bfloat16)[::2], np.array([1.5, 3], ml_dtypes.bfloat16)),
        (array.array("h", [1, 2]), np.array([1, 2], np.int16)),
        (b"ab", np.array([97, 98], np.uint8)),
        (bytearray(b"a"), np.array([97], np.uint8)),
        ([[1.0], [2.0]], np.array([[1.0], [2.0]])),
        (np.float16(2), np.array(2, np.float16)),
        (7, np.array(7)),
        (np.array([0, 2], np.uint8).view(bool), np.array([False, True])),
    ]:
        assert_same(device.put(given).fetch(), expected)


def test_what_cannot_cross_is_refused_with_its_cause(cluster):
    device = cluster()[0].device("/job:worker")
    for given, cause in [
        (np.zeros(2, np.complex64), "complex64"),
        (np.array(["a"]), "<U1"),
        (None, "object"),
        (np.ma.array([1, 2], mask=[0, 1]), "mask"),
        (torch.ones(2, requires_grad=True), "detach"),
        (torch.ones(2, device="meta"), "on the CPU"),
        (torch.ones(2, device="meta", dtype=torch.bfloat16), "on the CPU"),
        (np.zeros([1] * 33), "32"),
    ]:
        with fails("invalid_argument", cause):
            device.put(given)


def test_an_array_may_be_changed_as_soon_as_it_is_given(cluster):
    device = cluster()[0].local
    for given in (np.ones(LARGE), torch.ones(LARGE)):
        handle = device.put(given)
        given += 1
        assert (handle.fetch() == 1).all()


def test_a_lent_array_is_not_copied_and_is_let_go():
    seen = []
    ops = coterie.Registry()
    ops.add("Address", lambda x: seen.append(x.ctypes.data), outputs=0)
    with coterie.Server() as server, coterie.connect({"worker": [server.address]}, ops=ops) as ctx:
        given = np.ones(LARGE)
        alive, address = weakref.ref(given), given.ctypes.data
        handle = ctx.local.put(coterie.lend(given))
        del given
        ctx.local.run("Address", handle).ready()
        assert seen == [address] and alive() is not None
        handle.fetch()[:] = 0  # which must not reach the lent memory
        assert (handle.fetch() == 1).all()
        del handle
        eventually(lambda: alive() is None)


@pytest.mark.parametrize("size", [2, LARGE])
def test_results_are_written_in_place_in_every_layout(groups, transport, size):
    pair = groups(2, transport=transport)
    for mine, theirs, before in zip(layouts(size), layouts(size), layouts(size), strict=True):
        results([pair[0].all_reduce_async(mine), pair[1].all_reduce_async(theirs)])
        assert (mine == 2 * before).all() and (theirs == 2 * before).all()
    for dtype in (torch.float32, torch.bfloat16):
        tensors = [torch.ones(size, 2, dtype=dtype) for _ in pair]
        results(group.all_reduce_async(tensor[:, 0]) for group, tensor in zip(pair, tensors, strict=True))
        assert all((tensor == torch.tensor([2, 1])).all() for tensor in tensors)


def test_what_cannot_be_written_to_is_refused(groups):
    (alone,) = groups(1)
    for given, cause in [(coterie.lend(np.ones(2)), "read-only"), (b"ab", "read-only"), ([1], "list"), (1.0, "float")]:
        with fails("invalid_argument", "in place", cause):
            alone.all_reduce(given)
    alone.broadcast(b"a root only reads")
