import asyncio
import concurrent.futures
import dataclasses
import enum
import gc
import os
import pathlib
import signal
import subprocess
import sys
import threading
import time
import weakref
from typing import NamedTuple

import numpy as np
import pytest
from conftest import PATIENCE, eventually, fails, program, results, run

import coterie

TASK = "/job:worker/replica:0/task:"


class Ran(NamedTuple):
    device: str
    id: np.uint64
    attempt: np.uint32


class Colour(enum.Enum):
    red = 0
    green = 1


@dataclasses.dataclass
class Tree:
    colour: Colour | None
    choice: float | int | str
    weights: dict[tuple[int, str], set[bool]]
    children: "list[Tree]"
    size: int = dataclasses.field(init=False, default=0)


# These are written in C++.
@coterie.procedure
def score(name: str, xs: list[float]) -> float: ...
@coterie.procedure
def echo(tensors: list[np.ndarray]) -> list[np.ndarray]: ...
@coterie.procedure
def where(x: np.ndarray) -> Ran: ...


def await_key(key):
    call = coterie.current_call()
    call.store().add(key + "/began")
    call.store().get(key, timeout=PATIENCE)
    return call.attempt


def await_stop():
    call = coterie.current_call()
    call.store().set("left", str(call.time_left))
    eventually(lambda: call.stop_requested)


def die_of(number):
    if number == 13:
        os.kill(os.getpid(), signal.SIGKILL)
    return number


@pytest.fixture(scope="module")
def ctx():
    with coterie.LocalWorkers(2, allow_pickle=True) as workers, coterie.connect(workers.cluster()) as context:
        yield context


def test_python_calls_procedures_of_cpp():
    with (
        coterie.LocalWorkers(1, program=[os.environ["CPP_WORKER"]]) as workers,
        coterie.connect(workers.cluster()) as ctx,
    ):
        worker = ctx.device("/job:worker")
        assert worker.call(score, "abc", xs=[1, np.float32(0.5)]) == 4.5
        large = np.arange(100_000.0).reshape(2, -1)
        got = ctx.pool().submit(echo, [large.T, worker.put([1, 2])]).result(PATIENCE)
        assert np.array_equal(got[0], large.T) and got[1].tolist() == [1, 2]
        assert worker.call(where, large)[::2] == (worker.name, 1)

        @coterie.procedure
        def square(n: int) -> int: ...

        with fails("invalid_argument", "(i64) -> i64", "(i32) -> i32"):
            worker.call(square, 3)
        assert worker.call(coterie.procedure(lambda n: None, "square"), 3) == 9
        with fails("invalid_argument", "'x'", "a list"):
            worker.call(score, "abc", "x")
        with fails("permission_denied", "abs on", "--allow-pickle"):
            ctx.pool().submit(abs, 1).result(PATIENCE)


def test_procedures_in_python_keep_their_types(cluster):
    @coterie.procedure
    def prune(tree: Tree, *, keep: np.uint8 = 1) -> Tree:
        if keep == 0:
            raise ValueError("keep something")
        return dataclasses.replace(tree, children=tree.children[:keep])

    tree_type = "tuple[optional[i32], variant[f64, i64, str], map[tuple[i64, str], list[bool]], list[...], i64]"
    assert prune.signature == f"({tree_type}, u8) -> {tree_type}"
    ops = coterie.Registry()
    ops.add_procedure(prune)
    worker = cluster(ops=ops)[0].device("/job:worker")
    leaf = Tree(None, 2, {}, [])
    pruned = worker.call(prune, Tree(Colour.green, "\udcff", {(1, "a"): {True}}, [leaf, leaf]))
    assert pruned == Tree(Colour.green, "\udcff", {(1, "a"): {True}}, [leaf])
    assert type(pruned.children[0].choice) is int
    with fails("invalid_argument", "prune on", "keep something"):
        worker.call(prune, leaf, keep=0)
    with fails("invalid_argument", "300", "0 to 255"):
        worker.call(prune, leaf, keep=300)

    def bad(lock: threading.Thread) -> None: ...

    with pytest.raises(TypeError, match="Thread is no value"):
        coterie.procedure(bad)


def test_values_go_through_channels_mailboxes_and_the_store(peers, cluster):
    a, b = (session.rendezvous() for session in peers(2))
    a.send_value("/task:1", "v", {"x": [np.arange(50_000), None, b"\0"], 2: Tree(None, 1.5, {}, [])})
    got = b.recv_value("/task:0", "v", timeout=PATIENCE)
    assert got["x"][0][-1] == 49_999 and got["x"][1:] == [None, b"\0"] and got[2] == [None, [0, 1.5], {}, [], 0]
    a.send_value("/task:1", "v", [1, 2], list[int])
    with fails("invalid_argument", "list[i64]", "list[str]", "stays"):
        b.recv_value("/task:0", "v", list[str], timeout=PATIENCE)
    assert b.recv_any_value("v", set[int], timeout=PATIENCE)[1] == {1, 2}
    for wrong in (1 << 70, threading.Lock()):
        with fails("invalid_argument", "cannot be encoded"):
            a.send_value("/task:1", "v", wrong)

    ctx, (server,) = cluster()
    ctx.device("/job:worker").post_value("box", (1, "a"), tuple[int, str])
    assert server.mailbox("box").recv_value(tuple[int, str], timeout=PATIENCE)[1] == (1, "a")
    ctx.store().set_value("keys", {(1, (2, 3)): 4})
    assert ctx.store().get_value("keys") == {(1, (2, 3)): 4}
    ctx.store().set_value("colour", Colour.red, Colour)
    assert ctx.store().get_value("colour", Colour) is Colour.red


def test_the_store(peers):
    sessions = peers(3)
    store, other = sessions[1].store(), sessions[2].store()
    awaited = store.get_async("job/é")
    other.set("job/é", "é", lifetime="task")
    assert awaited.result(PATIENCE) == "é".encode()
    assert (store.add("job/n"), other.add("job/n", 4), store.try_get("none")) == (1, 5, None)
    assert store.compare_set("k", None, b"\xff") and not store.compare_set("k", "x", "y") and store.erase("k")
    assert store.list("job") == ["job/n", "job/é"]
    results(session.store().barrier_async("all") for session in sessions)
    with fails("deadline_exceeded", "waiting for " + TASK + "2"):
        store.barrier("two", ["/task:1", "/task:2"], timeout=0.1)
    sessions[2].server.stop()
    eventually(lambda: store.list() == ["job/n"])


def test_a_pool_is_an_executor(ctx):
    offset = 10
    with ctx.pool("/job:worker") as pool:
        assert isinstance(pool, concurrent.futures.Executor)
        assert list(pool.map(pow, range(500), [2] * 500, timeout=PATIENCE)) == [n * n for n in range(500)]
        futures = [pool.submit(lambda n, *, by: n * by + offset, n, by=2) for n in range(20)]
        assert sorted(each.result() for each in concurrent.futures.as_completed(futures, PATIENCE)) == [
            *range(10, 50, 2)
        ]
        late = pool.submit(time.sleep, 0.05)
    assert late.done() and pool.stats() == (521, 0, 0, 2)
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)

    async def both():
        return await ctx.pool().submit(abs, -1), await asyncio.get_running_loop().run_in_executor(ctx.pool(), abs, -2)

    assert asyncio.run(both()) == (1, 2)


def test_arguments_are_copied_at_submit_and_results_are_writable(ctx):
    def bump(array, blob):
        array += 1
        return array, blob

    pool = ctx.pool()
    for size in (4, 1 << 20):
        array = np.zeros((size // 2, 2), order="F")
        future = pool.submit(bump, array, bytes(size))
        array[:] = 5
        got, blob = future.result(PATIENCE)
        assert (got == 1).all() and got.flags.writeable and blob == bytes(size)
    assert not pool.submit(lambda array: array.flags.writeable, coterie.lend(array)).result(PATIENCE)

    for odd in (np.zeros((0, 3)), np.array(2.5), np.ones(9000, ">c8"), np.array(["a"]), np.ones(3, bool)):
        got = pool.submit(np.asarray, odd).result(PATIENCE)
        assert (got.dtype, got.shape, got.tolist()) == (odd.dtype, odd.shape, odd.tolist())

    handle = ctx.device(TASK + "1").put([1, 2])
    seen = pool.submit(lambda a, b: (coterie.current_call().device, (a + b).tolist()), handle, b=handle).result(
        PATIENCE
    )
    assert seen == (handle.device.name, [2, 4])


def test_what_a_function_raises_is_raised_with_its_traceback(ctx):
    class OddError(Exception):
        def __init__(self, a, b):
            super().__init__(f"{a} and {b}")

    def raise_odd():
        raise OddError(1, 2)

    pool = ctx.pool()
    with pytest.raises(ZeroDivisionError) as caught:
        pool.submit(lambda: 1 / 0).result(PATIENCE)
    assert "calls_test.py" in str(caught.value.__cause__)
    with fails("unknown", "OddError: 1 and 2"):
        pool.submit(raise_odd).result(PATIENCE)
    assert isinstance(pool.submit(sys.exit, 3).exception(PATIENCE), SystemExit)
    with pytest.raises(TypeError, match="pickle"):
        pool.submit(threading.Lock).result(PATIENCE)
    with pytest.raises(TypeError, match="pickle"):
        pool.submit(id, threading.Lock())
    assert pool.stats().retried == 0


def test_timeouts_and_cancellation_reach_the_function(ctx):
    store = ctx.store()
    future = ctx.pool().submit(await_stop)
    assert store.get("left", timeout=PATIENCE) == b"None"
    with pytest.raises(TimeoutError):
        future.result(0.01)
    assert future.cancel() and future.cancelled() and concurrent.futures.wait([future], 0).done
    with fails("deadline_exceeded", "await_stop"):
        ctx.pool().with_timeout(1).submit(await_stop).result(PATIENCE)
    assert 0 < float(store.get("left")) <= 1
    eventually(lambda: all(ctx.stats(task)["pending_ops"] == 0 for task in ctx.tasks("worker")))


def test_a_future_lets_go_of_its_arguments_and_is_freed(ctx):
    class Argument:
        pass

    argument = Argument()
    future = ctx.pool().submit(bool, argument)
    gc.disable()
    try:
        references = [weakref.ref(argument), weakref.ref(future)]
        assert future.result(PATIENCE)
        del argument, future
        eventually(lambda: not any(reference() for reference in references))
    finally:
        gc.enable()


def test_a_function_of_a_script_has_the_globals_of_its_submit():
    script = """
        def helper():
            return SCALE
        def scaled(x):
            return x * helper()
        def total():
            return sum(LIST)
        LIST = []
        with coterie.connect(coterie.LocalWorkers(1, allow_pickle=True).cluster()).pool() as pool:
            for SCALE in (2, 10):
                LIST.append(SCALE)
                print(pool.submit(scaled, np.ones((1, 2), ">i2")).result().tolist(), pool.submit(total).result())
    """
    assert run(program(script)).stdout.splitlines() == ["[[2, 2]] 2", "[[10, 10]] 12"]


def test_the_exit_waits_for_a_pool_and_then_closes_its_context(caplog):
    script = """
        import sys, time
        future = coterie.connect({"worker": sys.argv[1:]}).pool().submit(time.sleep, 0.2)
        future.add_done_callback(lambda done: print(done.result()))
    """
    with caplog.at_level("INFO", "coterie"), coterie.Server(allow_pickle=True) as server:
        assert run([*program(script), server.address]).stdout == "None\n"
        eventually(lambda: "ended" in caplog.text)
    assert "the context was closed" in caplog.text


def test_a_callback_may_wait_for_another_call(ctx):
    pool, seen = ctx.pool(), concurrent.futures.Future()
    first = pool.submit(await_key, "callback")
    first.add_done_callback(
        lambda _: seen.set_result(len(concurrent.futures.wait([pool.submit(abs, 1)], PATIENCE).done))
    )
    ctx.store().set("callback", "")
    assert seen.result(PATIENCE) == 1


def test_what_a_worker_has_started_ends_with_it():
    with coterie.LocalWorkers(1, allow_pickle=True) as workers, coterie.connect(workers.cluster()) as ctx:
        chatter = ["sh", "-c", "for i in $(seq 1200); do echo; sleep 0.1; done"]
        child = ctx.pool().submit(lambda: subprocess.Popen(chatter).pid).result(PATIENCE)
    state = pathlib.Path(f"/proc/{child}/stat")
    eventually(lambda: run(["sh", "-c", f"cat {state} || true"]).stdout.split()[2:3] in ([], ["Z"]))


def test_ordered_calls_keep_state(cluster):
    def push(number):
        time.sleep(0.002 if number % 50 == 0 else 0)
        numbers = coterie.current_call().resource("list", list)
        numbers.append(number)
        return numbers if number < 0 else None

    actor = cluster(threads=4)[0].device("/job:worker").ordered("list")
    for number in range(200):
        actor.call_async(push, number)
    assert actor.call(push, -1) == [*range(200), -1]


def test_a_server_runs_other_processes_functions_only_if_it_allows_pickles():
    client = """
        import sys
        with coterie.connect({"worker": sys.argv[1:]}) as ctx:
            for device in ctx.devices():
                try:
                    print(device.call(lambda: 7))
                except coterie.Error as error:
                    print(error.code.name)
    """
    with coterie.Server() as closed, coterie.Server(allow_pickle=True) as allowing:
        assert run([*program(client), closed.address, allowing.address]).stdout.split() == ["permission_denied", "7"]


def test_a_function_that_kills_workers_is_named_and_the_others_succeed():
    with coterie.LocalWorkers(3, allow_pickle=True) as workers, coterie.connect(workers.cluster()) as ctx:
        pool = ctx.pool()
        futures = [pool.submit(die_of, number) for number in range(100)]
        with fails("aborted", "die_of(13) seems to kill"):
            futures.pop(13).result(PATIENCE)
        assert results(futures) == [number for number in range(100) if number != 13]


def test_workers_join_drain_and_die():
    with (
        coterie.Server() as head,
        coterie.LocalWorkers(1, allow_pickle=True, flags=["--join", head.address]) as workers,
        coterie.follow(head.address) as ctx,
    ):
        pool, store = ctx.pool(), ctx.store()
        future = pool.submit(await_key, "a")
        store.get("a/began", timeout=PATIENCE)
        workers.add()
        workers.kill(0)
        eventually(lambda: store.get("a/began") == b"2")
        os.kill(workers.process_id(1), signal.SIGTERM)
        while ctx.next_event(timeout=PATIENCE).kind != "draining":
            pass
        store.set("a", "")
        assert future.result(PATIENCE) == 2
        eventually(lambda: not ctx.tasks("worker"))

        assert ctx.add("extra", None, head.address) == "/job:extra/replica:0/task:0"
        assert pool.submit(abs, -1).result(PATIENCE) == 1
        ctx.remove("/job:extra")
        head.drain()


def test_a_python_worker_exits_with_zero_once_drained():
    with coterie.LocalWorkers(1, allow_pickle=True) as workers:
        assert workers.stop(0) == 0
