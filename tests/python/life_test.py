"""Exit, garbage collection and fork."""

import gc

import pytest
from conftest import PATIENCE, eventually, launch, program, run

import coterie

START = """
        import atexit, gc, os, sys, threading, time
        ops = coterie.Registry()
        ops.add("Sleep", lambda seconds: time.sleep(seconds.item()), outputs=0)
        server = coterie.Server(ops=ops)
        ctx = coterie.connect({"worker": [server.address]})
        device = ctx.device("/job:worker")
"""


@pytest.mark.parametrize(
    "ending",
    [
        "kept = [device.put(coterie.lend(np.ones(1 << 20))), server.mailbox('in').recv_async(), device.put(1).fetch()]",
        "device.run('Sleep', 1000); [device.run('Sleep', 0.001) for _ in range(1000)]",
        """def forever():
            while True:
                try: device.run("Sleep", 0).ready_async().result(), ctx.sync()
                except coterie.Error: pass
        for _ in range(4): threading.Thread(target=forever, daemon=True).start()
        time.sleep(0.05)""",
        "threading.Thread(target=coterie.connect, args=['worker=' + server.address], daemon=True).start()",
        "class Late:\n            def __del__(self): self.ctx.close()\n        late = Late(); late.ctx = ctx",
    ],
)
def test_exit_is_clean_whatever_is_under_way(ending):
    for _ in range(3):
        assert "Traceback" not in run(program(f"{START}        {ending}")).stderr


def test_an_older_exit_handler_can_use_it():
    text = "        import atexit; atexit.register(lambda: print(device.put(5).fetch_async().result()))"
    assert run(program(text + START)).stdout == "5\n"


def test_a_last_send_arrives_although_nothing_is_closed():
    text = """
        import time
        def main():
            session = coterie.join(transport="tcp")
            session.group("all")
            if session.rank == 0:
                session.rendezvous().send(session.task(1), "x", np.ones(1 << 22))
            else:
                time.sleep(0.3)
                print(session.rendezvous().recv(session.task(0), "x").sum())
        main()
    """
    assert run(launch(2, "--", *program(text))).stdout == "[1] 4194304.0\n"


def test_what_is_collected_is_closed():
    with coterie.Server() as server:
        cycle = [coterie.connect({"worker": [server.address]}).device("/job:worker").put(1)]
        cycle.append(cycle)
        gc.collect()
        assert cycle[0].fetch() == 1 and server.stats()["contexts"] == 1
        del cycle
        gc.collect()
        eventually(lambda: server.stats()["contexts"] == 0)
    dropped = coterie.Server()
    with coterie.connect({"worker": [dropped.address]}) as ctx:
        del dropped
        assert ctx.next_event(timeout=PATIENCE).kind == "lost"


def test_a_forked_child_has_its_own_and_leaves_the_parents_alone():
    text = """
        handle = device.put(np.arange(1 << 20))
        fetched, waiting = handle.fetch(), server.mailbox("in").recv_async()
        for _ in range(5):
            device.run("Sleep", 0).ready()
            if (child := os.fork()) == 0:
                for use in (handle.fetch, waiting.result, ctx.close, lambda: device.put(1)):
                    try:
                        use()
                        sys.exit("it was not refused")
                    except coterie.Error as error:
                        assert "forked" in str(error)
                assert fetched[-1] == (1 << 20) - 1
                del handle, fetched, device, ctx, server, waiting, use
                gc.collect()
                with coterie.Server(ops=ops) as own, coterie.connect({"worker": [own.address]}) as ctx:
                    ctx.device("/job:worker").run("Sleep", 0).ready_async().result(30)
                sys.exit(0)
            assert os.waitpid(child, 0)[1] == 0
        assert (handle.fetch() == fetched).all()
    """
    run(program(START + text))
