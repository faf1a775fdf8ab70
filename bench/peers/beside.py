"""The report on rows in which Coterie took turns with a peer in one process: its speed over that of the best peer."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import geometric_mean, median

from rows import Row, markdown, number_text, size_text


@dataclass(frozen=True, order=True)
class Setting:
    transport: str
    ranks: int
    mode: str

    def __str__(self) -> str:
        return f"{self.transport}, {self.ranks} ranks, {self.mode}"


@dataclass(frozen=True)
class Goal:
    title: str
    # By mode or by transport.
    least_mean: Mapping[str, float]
    least_row: float


GOALS = {
    "beside_mpi": Goal("own memory", {"coroutine": 1.2, "blocking": 1.0}, 0.4),
    "beside_gloo": Goal("torch.distributed", {"shm": 5, "tcp": 1.5}, 1),
}

# By operation and size: the speed, and the peer.
Cells = dict[tuple[str, int], tuple[float, str]]


def setting_of(row: Row) -> Setting:
    return Setting("tcp" if row["peer"].endswith("-tcp") else "shm", row["ranks"], row["mode"])


def against_best(rows: list[Row]) -> dict[Setting, Cells]:
    turns: dict[tuple[Setting, str, int, str], list[float]] = defaultdict(list)
    for row in rows:
        turns[setting_of(row), row["operation"], row["bytes"], row["peer"]].append(row["speed"])
    best: dict[Setting, Cells] = defaultdict(dict)
    for (setting, operation, size, peer), speeds in turns.items():
        cell = (median(speeds), peer)
        best[setting][operation, size] = min(cell, best[setting].get((operation, size), cell))
    return dict(sorted(best.items()))


def mean_against(rows: list[Row], setting: Setting, peer: str) -> str:
    cells = against_best([row for row in rows if row["peer"] == peer]).get(setting)
    return number_text(geometric_mean(speed for speed, _ in cells.values())) if cells else ""


def tables(rows: list[Row], goal: Goal) -> list[str]:
    best = against_best(rows)
    made = []
    for setting, cells in best.items():
        sizes = sorted({size for _, size in cells})
        lines = [[str(setting), *map(size_text, sizes)]]
        for operation in dict.fromkeys(operation for operation, _ in cells):
            found = (cells.get((operation, size)) for size in sizes)
            lines.append([operation, *(f"{number_text(cell[0])} {cell[1]}" if cell else "" for cell in found)])
        made.append(markdown(lines))

    peers = sorted({row["peer"] for row in rows})
    head = [f"{goal.title}, times as fast as", *peers, "the best in each row", f"rows under {goal.least_row}"]
    lines = [[*head, "target", ""]]
    for setting, cells in best.items():
        mean = geometric_mean(speed for speed, _ in cells.values())
        low = sum(speed < goal.least_row for speed, _ in cells.values())
        least = goal.least_mean.get(setting.mode) or goal.least_mean[setting.transport]
        each = [mean_against(rows, setting, peer) for peer in peers]
        verdict = "met" if mean >= least and low == 0 else "MISSED"
        lines.append([str(setting), *each, number_text(mean), str(low), f"{least:g}", verdict])
    return [*made, markdown(lines)] if best else []


def ddp_tables(rows: list[Row]) -> list[str]:
    turns: dict[tuple[Setting, str], list[Row]] = defaultdict(list)
    for row in rows:
        turns[setting_of(row), row["operation"]].append(row)
    lines = [["DDP, steps a second", "Coterie", "Gloo", "times as fast"]]
    for (setting, model), each in sorted(turns.items()):
        ours, theirs, speed = (median(row[field] for row in each) for field in ("value", "peer_value", "speed"))
        label = f"{setting.transport}, {setting.ranks} ranks, {model}"
        lines.append([label, *map(number_text, (1e6 / ours, 1e6 / theirs, speed))])
    return [markdown(lines)] if rows else []


def report(rows: list[Row]) -> str:
    def of(workload: str) -> list[Row]:
        return [row for row in rows if row["workload"] == workload]

    made = [table for workload, goal in GOALS.items() for table in tables(of(workload), goal)]
    return "\n\n".join([*made, *ddp_tables(of("ddp"))])
