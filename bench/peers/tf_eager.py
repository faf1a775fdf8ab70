"""TensorFlow's remote eager execution, over gRPC."""

# mypy: disable-error-code="import-not-found, import-untyped"
import time
from collections.abc import Callable
from functools import partial

import method
import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.ops.gen_math_ops import add_v2 as add  # the thinnest Python wrapper

A = np.array([[1, 2], [3, 4]], np.float32)
# Each job has a network of its own.
WORKER_PORT, CLIENT_PORT = 21000, 22000


def device(task: int) -> tf.device:
    return tf.device(f"/job:worker/replica:0/task:{task}/device:CPU:0")


def server_def(job: str, task: int, jobs: dict[str, dict[int, str]]) -> tf.train.ServerDef:
    cluster = tf.train.ClusterSpec(jobs).as_cluster_def()
    return tf.train.ServerDef(cluster=cluster, job_name=job, task_index=task, protocol="grpc")


def client_def(client: int, workers: int) -> tf.train.ServerDef:
    tasks = {task: f"127.0.0.1:{WORKER_PORT + task}" for task in range(workers)}
    return server_def("client", 0, {"worker": tasks, "client": {0: f"127.0.0.1:{CLIENT_PORT + client}"}})


def worker(task: int) -> None:
    _server = tf.distribute.Server(server_def("worker", task, {"worker": {task: f"127.0.0.1:{WORKER_PORT + task}"}}))
    method.serve()


def start_workers(count: int) -> None:
    for process in [method.spawn(worker, task) for task in range(count)]:
        method.answer(process)


def connect(client: int, workers: int, synchronous: bool) -> None:
    context.ensure_initialized()
    tf.config.experimental.set_synchronous_execution(synchronous)
    context.set_server_def(client_def(client, workers))


def place(task: int, factor: int) -> tf.Tensor:
    """`factor * A`, computed on the worker, so that the client has no copy of it."""
    with device(task):
        return add(tf.constant(factor * A), tf.constant(0.0))


def in_new_client(function: Callable[[int], None], client: int) -> list[float]:
    with method.spawn(function, client) as process:
        return list(method.answer(process))


def roundtrip_client(synchronous: int) -> None:
    connect(synchronous, 1, bool(synchronous))
    a, b = place(0, 1), place(0, 2)
    with device(0):
        method.reply(method.measure(lambda: add(a, b).numpy(), partial(np.array_equal, 3 * A)))


def op_roundtrip(_ranks: int) -> None:
    start_workers(1)
    variants = {"async": in_new_client(roundtrip_client, 0), "sync": in_new_client(roundtrip_client, 1)}
    method.emit_best("op_roundtrip", variants, 16)


def op_throughput(_ranks: int) -> None:
    def chain() -> tf.Tensor:
        total = a
        for _ in range(method.CHAIN):
            total = add(total, a)
        return total.numpy()

    start_workers(1)
    connect(0, 1, synchronous=False)
    a = place(0, 1)
    with device(0):
        method.emit_throughput(chain, partial(np.array_equal, (method.CHAIN + 1) * A))


def get_first_result(task: int) -> None:
    a = place(task, 1)
    with device(task):
        method.require(np.array_equal(add(a, a).numpy(), 2 * A))


def joining_client(client: int) -> None:
    add(tf.constant(A), tf.constant(A))  # TensorFlow's own start-up is no part of connecting.
    start = time.perf_counter()
    connect(client, 2, synchronous=True)
    get_first_result(1)
    connected = time.perf_counter()
    context.update_server_def(client_def(client, 3))
    updated = time.perf_counter()
    get_first_result(2)
    method.reply([(connected - start) * 1e3, (updated - connected) * 1e3])


def time_joins(which: int) -> list[float]:
    start_workers(3)
    return [in_new_client(joining_client, client)[which] for client in range(4)][1:]


def context_create(_ranks: int) -> None:
    method.emit("context_create", time_joins(0), "ms", None, 3)


def cluster_update(_ranks: int) -> None:
    method.emit("cluster_update", time_joins(1), "ms", None, 4)


method.main([worker, roundtrip_client, joining_client, op_roundtrip, op_throughput, context_create, cluster_update])
