"""The code of docs/python.md. Start it as `coterie launch -n 3 -- python tour.py`."""

import asyncio

import numpy as np

import coterie

x = np.array([[1, 2], [3, 4]], np.float32)


@coterie.procedure
def score(name: str, xs: list[float]) -> int:
    return len(name) + len(xs)


ops = coterie.Registry()
ops.add_procedure(score)
ops.add("Scale", lambda array, *, by=2: array * by)

with coterie.Server(ops=ops) as server, coterie.connect({"worker": [server.address]}) as ctx:
    worker = ctx.device("/job:worker/task:0")
    y = worker.run("MatMul", x, x, transpose_b=True)  # a handle, at once
    assert worker.run("Scale", y, by=10).fetch(timeout=5).tolist() == [[50, 110], [110, 250]]

    assert worker.call(score, "a", [0.5, 2]) == 3

    async def fetch_and_wait() -> None:
        assert (await y)[0, 0] == 5
        await ctx.sync_async(timeout=5)

    asyncio.run(fetch_and_wait())

with coterie.LocalWorkers(2, allow_pickle=True) as workers, coterie.connect(workers.cluster()) as ctx:
    with ctx.pool("/job:worker", retries=3) as pool:
        assert list(pool.map(lambda n: n * n, range(4))) == [0, 1, 4, 9]

with coterie.join() as session:
    group = session.group("all")
    gradient = np.ones(1000, np.float32)
    averaging = group.all_reduce_async(gradient, op="mean")  # in place, and under way
    ranks = group.all_gather(group.rank)
    averaging.result()
    assert ranks.tolist() == list(range(group.size)) and (gradient == 1).all()
