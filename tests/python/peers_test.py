import os

import numpy as np
from conftest import PATIENCE, fails, launch, program, results, run


def row(group):
    return np.arange(4) + 10 * group.rank


def lists(futures):
    return [None if result is None else result.tolist() for result in results(futures)]


def test_collectives_that_give_arrays(groups, transport):
    three = groups(3, transport=transport)
    everything = [0, 1, 2, 3, 10, 11, 12, 13, 20, 21, 22, 23]
    assert lists(g.all_gather_async(row(g)) for g in three) == [everything] * 3
    assert lists(g.gather_async(row(g), 1) for g in three) == [None, everything, None]
    assert lists(g.reduce_scatter_async(row(g), "max") for g in three) == [[20, 21], [22], [23]]
    assert lists(g.all_to_all_async(row(g)) for g in three) == [[0, 1, 10, 11, 20, 21], [2, 12, 22], [3, 13, 23]]
    assert lists(g.scatter_async(row(g) if g.rank == 1 else None, 1) for g in three) == [[10, 11], [12], [13]]
    for got in results(g.all_gather_list_async(np.ones(g.rank)) for g in three):
        assert [len(array) for array in got] == [0, 1, 2]
    dealt = results(g.all_to_all_list_async(list(row(g)[:3])) for g in three)
    assert dealt == [[0, 10, 20], [1, 11, 21], [2, 12, 22]]


def test_collectives_in_place(groups):
    three = groups(3)

    def after(begin, make=row):
        arrays = [make(group) for group in three]
        results(map(begin, three, arrays))
        return [array.tolist() for array in arrays]

    assert after(lambda g, x: g.all_reduce_async(x, op="mean")) == [[10, 11, 12, 13]] * 3
    assert after(lambda g, x: g.broadcast_async(x, 2)) == [[20, 21, 22, 23]] * 3
    assert after(lambda g, x: g.reduce_async(x, 1)) == [[0, 1, 2, 3], [30, 33, 36, 39], [20, 21, 22, 23]]
    assert after(lambda g, x: g.all_gather_into_async(row(g), x, [1, 0, 3])) == [[0, 20, 21, 22]] * 3
    firsts = after(lambda g, x: g.reduce_scatter_into_async(row(g), x, "min", [0, 1, 3]))
    assert firsts == [[0, 1, 2, 3], [0, 11, 12, 13], [1, 2, 3, 23]]
    assert after(lambda g, x: g.all_to_all_into_async(row(g)[:3], x[:3]))[1] == [1, 11, 21, 13]


def test_a_mismatch_reaches_all_and_the_next_collective_works(groups):
    three = groups(3)
    for future in [group.all_reduce_async(np.ones(5 if group.rank == 2 else 4)) for group in three]:
        with fails("invalid_argument", "task:2", "[5]"):
            future.result(PATIENCE)
    with fails("invalid_argument", "'avg'", "mean"):
        three[0].all_reduce(np.ones(1), "avg")
    results(group.barrier_async() for group in three)


def test_split_and_close(groups):
    parts = results(group.split_async(group.rank % 2 if group.rank else -1, -group.rank) for group in groups(4))
    assert [part and (part.rank, part.size) for part in parts] == [None, (1, 2), (0, 1), (0, 2)]
    parts[2].close()
    with fails("aborted"):
        parts[2].barrier()


def test_channels_and_steps(peers, transport):
    first, second = peers(2, transport=transport)
    sequences = [session.step_sequence(7) for session in (first, second)]
    results(sequence.refresh_async() for sequence in sequences)
    step = sequences[0].next()
    assert step == sequences[1].next() and first.rank_of(second.task(1)) == second.rank == 1
    here, there = first.rendezvous(step), second.rendezvous(step)
    large, room = np.arange(1 << 20), np.zeros(1 << 21, int)
    sent = [here.send_async(first.task(1), "x", 1), here.send_from_async(first.task(1), "x", large)]
    here.send(first.task(1), "x", [[3]])
    assert there.recv_any("x") == (first.task(0), 1)
    with fails("out_of_range"):
        there.recv_into(first.task(0), "x", room[:5])
    assert there.recv_into(first.task(0), "x", room[::2]) == len(large) and (room[::2] == large).all()
    assert there.recv(first.task(0), "x").tolist() == [[3]] and results(sent) == [None, None]
    waiting = there.recv_async(first.task(0), "x")
    sequences[1].retire(step)
    with fails("aborted"):
        waiting.result(PATIENCE)


def test_survivors_regroup(peers):
    sessions = peers(3)
    three = results(session.group_async("all") for session in sessions)
    sessions[0].server.stop()
    with fails("unavailable") as caught:
        three[1].barrier(timeout=PATIENCE)
    assert caught.value.task == sessions[1].next_event(timeout=PATIENCE).task == sessions[1].task(0)
    two = results(session.regroup_async("all") for session in sessions[1:])
    assert [(group.rank, group.size, group.generation) for group in two] == [(0, 2, 1), (1, 2, 1)]
    assert lists(group.all_gather_async(group.rank) for group in two) == [[0, 1]] * 2


def test_python_and_cpp_share_a_group():
    python = program("""
        with coterie.join() as session:
            numbers = np.array([1, session.rank], np.int32)
            session.group("all").all_reduce(numbers)
            print("python", *numbers)
    """)
    choose = 'if [ $COTERIE_RANK = 1 ]; then exec "$0"; else exec "$@"; fi'
    lines = run(launch(3, "--", "sh", "-c", choose, os.environ["CPP_PEER"], *python)).stdout.splitlines()
    assert sorted(lines) == ["[0] python 3 3", "[1] c++ 3 3", "[2] python 3 3"]
