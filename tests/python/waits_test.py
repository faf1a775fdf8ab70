import ast
import asyncio
import concurrent.futures
import contextlib
import inspect
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from conftest import PATIENCE, fails, program, results

import coterie
from coterie import _native


def test_every_wait_has_a_timeout_a_twin_and_a_docstring():
    waits = 0
    for owner in [coterie, *filter(inspect.isclass, (getattr(coterie, name) for name in coterie.__all__))]:
        for name, member in inspect.getmembers(owner, inspect.isfunction):
            if not member.__module__.startswith("coterie") or name.startswith("_"):
                continue
            assert member.__doc__, member
            if hasattr(member, "__wrapped__"):
                waits += 1
                assert inspect.signature(member).parameters["timeout"].kind == inspect.Parameter.KEYWORD_ONLY
                assert hasattr(owner, name.removesuffix("_async") + "_async"), member
    assert waits > 100


def test_the_stub_lists_what_the_extension_has():
    def public(names):
        return {name for name in names if not name.startswith("_")}

    nodes = ast.parse(Path(coterie.__file__).with_name("_native.pyi").read_text()).body
    stubs = {node.name: node for node in nodes if hasattr(node, "name")}
    assert public(stubs) | {"version", "pickle_procedure"} == public(dir(_native))
    for name in public(stubs):
        if inspect.isclass(real := getattr(_native, name)) and not hasattr(real, "__members__"):
            classes = [stubs[name], *(stubs[base.id] for base in stubs[name].bases if isinstance(base, ast.Name))]
            assert public(getattr(node, "name", "_") for each in classes for node in each.body) == public(dir(real))


def test_a_timeout_says_who_is_missing_and_frees_the_array(groups):
    first, second = groups(2)
    for wait in (first.all_reduce, lambda x, timeout: first.all_reduce_async(x, timeout=timeout).result(PATIENCE)):
        mine, theirs = np.ones(1 << 18), np.ones(1 << 18)
        with fails("deadline_exceeded", "within 50 ms", "waiting for", "task:1"):
            wait(mine, timeout=0.05)
        mine[:] = 7
        second.all_reduce(theirs)
        assert (theirs == 2).all() and (mine == 7).all()


def test_receives_that_time_out_or_are_cancelled_lose_nothing(peers):
    first, second = peers(2)
    sender = threading.Thread(target=lambda: [first.rendezvous().send(first.task(1), "x", n) for n in range(2000)])
    sender.start()
    got, channels = [], second.rendezvous()
    while len(got) < 2000:
        future = channels.recv_async(first.task(0), "x")
        if not future.cancel():
            got.append(future.result(PATIENCE))
        try:
            got.append(channels.recv(first.task(0), "x", timeout=0))
        except coterie.Error as error:
            assert error.code == coterie.Code.deadline_exceeded
    sender.join()
    assert got == list(range(2000))


def test_odd_timeouts(groups):
    (alone,) = groups(1)
    for timeout in (float("inf"), 10**30, -1, timedelta(1)):
        alone.barrier(timeout=timeout)
    with fails("invalid_argument", "timeout"):
        alone.barrier(timeout=float("nan"))


def test_many_threads_wait_at_once(groups):
    four = groups(4)

    def count(group):
        total = np.zeros(1)
        for _ in range(500):
            total[0] += 1
            group.all_reduce(total, "max", timeout=PATIENCE)
        return total[0]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count, four)) == [500] * 4


def test_a_callback_may_wait_for_a_later_future(groups):
    first, second = groups(2)
    nested = concurrent.futures.Future()
    first.barrier_async().add_done_callback(lambda _: nested.set_result(first.barrier_async().result(PATIENCE)))
    results([second.barrier_async(), second.barrier_async(), nested])


def test_asyncio():
    async def main():
        async with await coterie.Server.start_async() as server:
            async with await coterie.connect_async({"worker": [server.address]}) as ctx:
                device = ctx.device("/job:worker")
                assert await asyncio.gather(*(device.run("Neg", n) for n in range(50))) == [-n for n in range(50)]
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(server.mailbox("in").recv_async(), 0.02)
                await device.post_async("in", 5)
                assert (await server.mailbox("in").recv_async()).array == 5
                with fails("invalid_argument"):
                    await device.run("Add", [1, 2], [1, 2, 3])

    asyncio.run(asyncio.wait_for(main(), PATIENCE))


def test_asyncio_loses_no_value_to_a_cancellation_and_no_cancellation_to_a_value(peers):
    first, second = peers(2)
    channels, got = second.rendezvous(), []

    async def receive():
        while True:
            got.append(await channels.recv_async(first.task(0), "x"))

    async def main():
        for number in range(300):
            first.rendezvous().send(first.task(1), "x", number)
        while len(got) < 150:
            with contextlib.suppress(TimeoutError):
                got.append(await asyncio.wait_for(channels.recv_async(first.task(0), "x"), 1e-5 * (len(got) % 9 + 1)))
        while len(got) < 300:
            task = asyncio.create_task(receive())
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()

    asyncio.run(asyncio.wait_for(main(), PATIENCE))
    assert got == list(range(300))


@pytest.mark.parametrize(
    "wait",
    [
        "server.mailbox('in').recv()",
        "server.mailbox('in').recv_async().result()",
        "coterie.Server(meet_at='127.0.0.1:%d' % port, cluster_size=2, task='/task:0')",
        "coterie.connect('worker=127.0.0.1:%d' % port)",
    ],
)
def test_ctrl_c_ends_a_wait(wait):
    text = f"""
        import signal, socket, threading, os
        signal.signal(signal.SIGINT, signal.default_int_handler)
        server, keeper = coterie.Server(), socket.socket()
        keeper.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        keeper.bind(("127.0.0.1", 0))
        port = keeper.getsockname()[1]
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            {wait}
        except KeyboardInterrupt:
            print(server.mailbox("in").size)
            raise
    """
    done = subprocess.run(program(text), capture_output=True, text=True, timeout=25)  # under `connect_timeout`
    assert (done.returncode, done.stdout) == (-signal.SIGINT, "0\n"), done.stderr


def test_heartbeats_go_on_while_python_keeps_the_gil():
    with subprocess.Popen([sys.executable, "-m", "coterie", "worker"], stdout=subprocess.PIPE, text=True) as worker:
        try:
            with coterie.connect("worker=" + worker.stdout.readline().split()[-1], keep_alive=1) as ctx:
                handle, usual = ctx.device("/job:worker").put(coterie.lend(np.ones(1 << 20))), sys.getswitchinterval()
                sys.setswitchinterval(100)
                until = time.monotonic() + 2
                while time.monotonic() < until:
                    pass
                sys.setswitchinterval(usual)
                assert handle.fetch().sum() == 1 << 20
        finally:
            worker.terminate()
