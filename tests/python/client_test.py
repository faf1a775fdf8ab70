import json
import logging
import pickle
import threading

import numpy as np
import pytest
from conftest import PATIENCE, eventually, fails

import coterie

M = np.array([[1, 2], [3, 4]], np.float32)
TASK_0, TASK_1 = (f"/job:worker/replica:0/task:{index}" for index in range(2))


def test_ops_attributes_and_handles(cluster, transport):
    ctx, _ = cluster(2, transport)
    first, second = ctx.devices()
    assert first == ctx.device("/job:worker/task:0") != second and ctx.tasks() == [TASK_0, TASK_1]
    product = first.run("MatMul", M, M, transpose_b=True)
    best, where = second.run_all("TopK", product, k=np.int32(1))
    assert best.fetch().tolist() == [[11], [25]] and where.fetch().tolist() == [[1], [1]]
    assert product.to(ctx.local).device == ctx.local
    assert first.run("Reshape", M, shape=(4,), after=best).fetch().tolist() == [1, 2, 3, 4]
    with fails("invalid_argument", "run_all"):
        first.run("TopK", M, k=1)
    with fails("invalid_argument", "'k'"):
        first.run_all("TopK", M, k=None)
    with fails("not_found", "MatMul"):
        first.run("Matmul", M, M)


def test_an_error_names_its_code_task_and_op(cluster):
    ctx, _ = cluster()
    with fails("invalid_argument") as caught:
        ctx.device("/job:worker").run("MatMul", M, np.zeros((3, 2), np.float32)).fetch()
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.task, error.op) == (TASK_0, "MatMul")
    assert str(error) == f"MatMul on {TASK_0}: shapes [2,2] and [3,2] do not multiply"


def test_a_cluster_in_any_form(tmp_path):
    (tmp_path / "cluster").write_text("worker=a:1,b:2\n")
    forms = ["worker=a:1,b:2", {"worker": ["a:1", "b:2"]}, {"worker": {0: "a:1", 1: "b:2"}}, tmp_path / "cluster"]
    for form in [*forms, json.dumps(forms[1]), coterie.ClusterSpec(forms[0])]:
        assert coterie.ClusterSpec(form).tasks() == [("worker", 0, "a:1"), ("worker", 1, "b:2")]
    with fails("invalid_argument"):
        coterie.connect({"worker": ["no port"]})


def test_wrong_options_are_named():
    for options, words in [
        ({"secrett": "x"}, "no option 'secrett', only ops, secret"),
        ({"threads": -1}, "'threads' cannot be -1"),
        ({"limits": {"bytes": 1}}, "no option 'bytes'"),
        ({"ops": {}}, "'ops' cannot be"),
    ]:
        with pytest.raises(TypeError, match=words):
            coterie.Server(**options)
    with coterie.Server(secret="one") as server, fails("unauthenticated"):
        coterie.connect({"worker": [server.address]}, secret="another")


def test_variables_and_functions(cluster):
    ctx, _ = cluster(2)
    first, second = ctx.devices()
    weights = second.variable("weights", M)

    @ctx.trace
    def layer(x):
        return first.run("MatMul", x, weights.read())

    before = layer(M)
    weights.add(M)
    assert (before.fetch() == M @ M).all() and (layer(first.put(M)).fetch() == 2 * M @ M).all()
    pair = ctx.trace(lambda a, b: (first.run("Add", a, b), second.run("Neg", a)))(M, M)
    assert [handle.fetch()[0, 0] for handle in pair] == [2, -1]
    ctx.trace(lambda: weights.assign(M) and None)().ready()
    assert (second.variable("weights").read().fetch() == M).all() and second.resources() == ["weights"]
    second.drop_resource("weights").ready()
    assert second.resources() == []
    with pytest.raises(ZeroDivisionError):
        ctx.trace(lambda x: 1 / 0)
    with fails("invalid_argument", "returns handles"):
        ctx.trace(lambda x: M)


def test_mailboxes(cluster):
    ctx, (server,) = cluster()
    box, device = server.mailbox("in", messages=1), ctx.device("/job:worker")
    device.post("in", M)
    assert not device.try_post("in", M) and box.size == 1
    sender, array = box.recv()
    assert "client" in sender and (array == M).all() and box.try_recv() is None
    box.close()
    with fails("aborted"):
        box.recv()


def test_losses_updates_and_the_log(cluster, caplog):
    ctx, servers = cluster(2)
    device = ctx.device(TASK_1)
    servers[1].stop()
    event = ctx.next_event(timeout=PATIENCE)
    assert (event.kind, event.task, event.cause.code) == ("lost", TASK_1, coterie.Code.unavailable) and not device.alive
    eventually(lambda: any(level == logging.WARNING and TASK_1 in line for _, level, line in caplog.record_tuples))
    with coterie.Server() as fresh:
        spec = ctx.cluster()
        spec.set("worker", 1, fresh.address)
        ctx.update(spec)
        assert ctx.next_event().kind == "replaced" and (device.put(M).fetch() == M).all()


def test_handles_are_freed_and_traced(cluster):
    ctx, (server,) = cluster()
    ctx.start_tracing()
    handle = ctx.device("/job:worker").run("Neg", M)
    ctx.sync()
    assert ctx.stats(TASK_0)["handles"] == 1
    assert any(event.get("name") == "Neg" for event in json.loads(ctx.collect_trace())["traceEvents"])
    del handle
    eventually(lambda: server.stats()["handles"] == 0)


def test_file_ops(cluster, tmp_path):
    ops = coterie.Registry()
    ops.add_file_ops(tmp_path)
    cluster(ops=ops)[0].device("/job:worker").run("Save", M, path="m.npy").ready()
    assert (np.load(tmp_path / "m.npy") == M).all()


def test_ops_written_in_python(cluster):
    ops = coterie.Registry()
    ops.add("Scale", lambda x, *, by=2: x * by)
    ops.add("Both", lambda *xs: (min(xs), max(xs)), outputs=2)
    ops.add("Write", lambda x: x.fill(0))
    ops.add("Divide", lambda: 1 // 0)
    ops.add("Forget", lambda: None)
    ops.add("Leave", lambda: exit(3))
    device = cluster(ops=ops)[0].device("/job:worker")
    assert (device.run("Scale", device.run("Scale", M), by=5).fetch() == 10 * M).all()
    assert [handle.fetch() for handle in device.run_all("Both", 3, 1, 2)] == [1, 3]
    for call, code, words in [
        (lambda: device.run("Scale"), "invalid_argument", "takes 1 input"),
        (lambda: device.run("Scale", M, bye=1), "invalid_argument", "'bye'"),
        (lambda: device.run("Write", M), "invalid_argument", "read-only"),
        (lambda: device.run("Divide"), "unknown", f"Divide on {TASK_0}: ZeroDivisionError"),
        (lambda: device.run("Divide"), "unknown", "client_test.py:"),
        (lambda: device.run("Forget"), "internal", "gave 0 outputs"),
        (lambda: device.run("Leave"), "unknown", "SystemExit"),
    ]:
        with fails(code, words):
            call().fetch()
    with fails("already_exists"):
        ops.add("Scale", abs)


def test_kernels_wait_for_each_other_and_for_the_client(cluster):
    ops, kept = coterie.Registry(), []

    @ops.op("Echo", outputs=0)
    def echo(call):
        kept.append(call)
        sender, array = call.rendezvous().recv_any("ping")
        call.group("workers").all_reduce(array)
        call.rendezvous().send(sender, "pong", array)

    ctx, _ = cluster(3, ops=ops)
    with ctx.step() as step:
        for number, task in enumerate(ctx.tasks()):
            step.device(task).run("Echo")
            step.rendezvous().send(task, "ping", number)
        assert [step.rendezvous().recv(task, "pong", timeout=PATIENCE) for task in ctx.tasks()] == [3, 3, 3]
    with fails("failed_precondition", "has ended"):
        kept[0].rendezvous()


def test_a_kernel_sees_that_its_step_is_cancelled(cluster):
    ops, began, ended = coterie.Registry(), threading.Event(), threading.Event()

    @ops.op("Spin", outputs=0)
    def spin(call):
        began.set()
        eventually(lambda: call.stop_requested)
        ended.set()

    ctx, _ = cluster(ops=ops)
    with pytest.raises(KeyError), ctx.step() as step:
        step.device("/job:worker").run("Spin")
        assert began.wait(PATIENCE)
        raise KeyError
    assert ended.wait(PATIENCE)
