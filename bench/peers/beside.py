"""The report on beside_mpi.cpp's rows: Coterie's speed on a program's own memory, over that of the best MPI."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import geometric_mean, median

from rows import Row, markdown, number_text, size_text

LEAST_MEAN = {"coroutine": 1.2, "blocking": 1.0}
LEAST_ROW = 0.4


@dataclass(frozen=True, order=True)
class Setting:
    transport: str
    ranks: int
    mode: str


# By operation and size: the speed, and the peer.
Cells = dict[tuple[str, int], tuple[float, str]]


def against_best(rows: list[Row]) -> dict[Setting, Cells]:
    turns: dict[tuple[Setting, str, int, str], list[float]] = defaultdict(list)
    for row in rows:
        if row["workload"] == "beside_mpi":
            setting = Setting("tcp" if row["peer"].endswith("-tcp") else "shm", row["ranks"], row["mode"])
            turns[setting, row["operation"], row["bytes"], row["peer"]].append(row["speed"])
    best: dict[Setting, Cells] = defaultdict(dict)
    for (setting, operation, size, peer), speeds in turns.items():
        cell = (median(speeds), peer)
        best[setting][operation, size] = min(cell, best[setting].get((operation, size), cell))
    return dict(sorted(best.items()))


def mean_against(rows: list[Row], setting: Setting, peer: str) -> str:
    cells = against_best([row for row in rows if row["peer"] == peer]).get(setting)
    return number_text(geometric_mean(speed for speed, _ in cells.values())) if cells else ""


def report(rows: list[Row]) -> str:
    best = against_best(rows)
    tables = []
    for setting, cells in best.items():
        sizes = sorted({size for _, size in cells})
        lines = [[f"{setting.transport}, {setting.ranks} ranks, {setting.mode}", *map(size_text, sizes)]]
        for operation in dict.fromkeys(operation for operation, _ in cells):
            found = (cells.get((operation, size)) for size in sizes)
            lines.append([operation, *(f"{number_text(cell[0])} {cell[1]}" if cell else "" for cell in found)])
        tables.append(markdown(lines))

    peers = sorted({row["peer"] for row in rows if row["workload"] == "beside_mpi"})
    lines = [["own memory, times as fast as", *peers, "the best in each row", f"rows under {LEAST_ROW}", "target", ""]]
    for setting, cells in best.items():
        mean = geometric_mean(speed for speed, _ in cells.values())
        low = sum(speed < LEAST_ROW for speed, _ in cells.values())
        goal = LEAST_MEAN[setting.mode]
        label = f"{setting.transport}, {setting.ranks} ranks, {setting.mode}"
        each = [mean_against(rows, setting, peer) for peer in peers]
        verdict = "met" if mean >= goal and low == 0 else "MISSED"
        lines.append([label, *each, number_text(mean), str(low), f"{goal:g}", verdict])
    return "\n\n".join([*tables, markdown(lines)]) if best else ""
