"""The ops of models against NumPy, and checkpoints as Python's own readers see them."""

import json
import math

import numpy as np
import pytest
from safetensors.numpy import load_file

import coterie

random = np.random.default_rng(0)


@pytest.fixture
def ctx(tmp_path):
    with (
        coterie.LocalWorkers(2, flags=["--data-dir", str(tmp_path)]) as workers,
        coterie.connect(workers.cluster()) as ctx,
    ):
        yield ctx


def test_ops_agree_with_numpy(ctx):
    device = ctx.devices()[0]
    x, scale, bias = random.normal(size=(3, 5, 300)), random.normal(size=300), random.normal(size=300)
    erf = np.vectorize(math.erf)
    centred = x - x.mean(-1, keepdims=True)
    scores = np.where(np.tri(5, dtype=bool), np.exp(x @ x.transpose(0, 2, 1) / 300**0.5), 0)
    added = x.copy()
    np.add.at(added, [2, 0, 2], x)
    for handle, expected in [
        (device.run("Sin", x * 100), np.sin(x * 100)),
        (device.run("Cos", x * 1e5), np.cos(x * 1e5)),
        (device.run("Rsqrt", abs(x)), abs(x) ** -0.5),
        (device.run("Erf", x), erf(x)),
        (device.run("Gelu", x), x * (1 + erf(x / 2**0.5)) / 2),
        (device.run("Silu", x), x / (1 + np.exp(-x))),
        (device.run("LayerNorm", x, scale, bias), centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale + bias),
        (device.run("RMSNorm", x, scale), x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * scale),
        (device.run("LogSoftmax", x), x - np.log(np.exp(x).sum(-1, keepdims=True))),
        (device.run("Split", x, axis=1, parts=3, index=1), np.array_split(x, 3, axis=1)[1]),
        (device.run("Cumsum", x), np.cumsum(x)),
        (device.run("Sort", x, axis=1), np.sort(x, axis=1)),
        (device.run("ArgSort", x.round()), np.argsort(x.round(), kind="stable")),
        (device.run("Attention", x, x, x), scores / scores.sum(-1, keepdims=True) @ x),
        (device.run("ScatterAdd", x, [2, 0, 2], x), added),
        (device.run("SegmentSum", x, [2, 0, 2], count=3), added - x),
    ]:
        np.testing.assert_allclose(handle.fetch(), expected, rtol=1e-11, atol=1e-12, strict=True)


def test_operators_and_descriptions(ctx):
    x = np.array([[1, 2], [3, 4]], np.float16)
    handle = ctx.devices()[0].put(x)
    result = (x - -handle @ handle * 2) / 4 + 1 / handle
    np.testing.assert_array_equal(result.fetch(), (x - -x @ x * 2) / 4 + 1 / x, strict=True)
    assert (result.dtype(), result.shape()) == (np.float16, (2, 2))
    with pytest.raises(coterie.Error, match="do not broadcast$"):
        (handle + np.zeros(3, np.float16)).fetch()


def test_a_checkpoint_is_ordinary_safetensors(ctx, tmp_path):
    first, second = ctx.devices()
    table = first.variable("table", np.zeros((3, 2), np.float32))
    second.variable("steps", np.int64(7))
    table.scatter_add([2, 2], np.float32(1))
    table.assign_slice([0, 1], np.float32(5))
    ctx.save("saved")
    table.add(np.float32(1))
    ctx.restore("saved")
    assert table.gather([2, 0]).fetch().tolist() == [[2, 2], [0, 5]]

    index = json.loads((tmp_path / "saved/model.safetensors.index.json").read_text())
    saved = {name: load_file(tmp_path / "saved" / file)[name].tolist() for name, file in index["weight_map"].items()}
    assert saved == {"steps": 7, "table": [[0, 5], [0, 0], [2, 2]]}
    assert index["metadata"] == {"total_size": 32}
