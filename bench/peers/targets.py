"""What is compared with what, the goal for each ratio, and the table of results."""

import math
from dataclasses import dataclass
from statistics import median

from rows import Row, by_turn, figure_text, markdown, number_text, select, shapes, size_text

KIB, MIB = 1 << 10, 1 << 20
SHM, TCP, POOL = "coterie-shm", "coterie-tcp", "coterie-pool"
MPI_SHM, MPI_TCP = ("openmpi-shm", "openmpi-default"), ("openmpi-tcp",)
RPC = ("torch-rpc", "tensorflow")


@dataclass(frozen=True)
class Target:
    workload: str
    ours: str
    # The best of these that ran counts.
    peers: tuple[str, ...] = ()
    # The goal, if there is one: so many times as fast as the peer, so many times its time, or a bound of our own.
    faster: float | None = None
    slower: float | None = None
    under: float | None = None
    # Where it holds. Any other size is compared under a later target, or not at all.
    sizes: range = range(1 << 62)
    ranks: int | None = None
    peer_workload: str | None = None
    field: str = "value"

    @property
    def least_speed(self) -> float | None:
        return 1 / self.slower if self.slower else self.faster

    def goal_text(self, unit: str) -> str:
        if self.under is not None:
            return f"under {figure_text(self.under, unit)}"
        if self.slower:
            return f"≤ {self.slower:g}× the time"
        return f"≥ {self.faster:g}× the speed" if self.faster else ""


COUNTED = ("op_roundtrip", "op_throughput", "pingpong", "pingpong_own_memory", "allreduce", "allreduce_own_memory")
TINY, LARGE = range(5), range(64 * KIB, 1 << 62)
TARGETS = [
    Target("op_roundtrip", SHM, RPC, faster=150),
    Target("op_roundtrip", TCP, RPC, faster=20),
    Target("op_throughput", SHM, RPC, faster=1000),
    Target("op_throughput", TCP, RPC),
    Target("op_roundtrip", "coterie-python", RPC),
    Target("op_throughput", "coterie-python", RPC),
    Target("pingpong", SHM, MPI_SHM, slower=2, sizes=TINY),
    # A large echo in shared memory copies nothing, so its target is on the two workloads that move the bytes.
    Target("pingpong", SHM, MPI_SHM),
    Target("pingpong", TCP, MPI_TCP, slower=1.15, sizes=TINY),
    Target("pingpong", TCP, ("raw-tcp",), faster=0.9, sizes=LARGE),
    Target("pingpong", TCP, (*MPI_TCP, "gloo"), faster=1, sizes=LARGE),
    Target("pingpong", TCP, MPI_TCP),
    Target("pingpong_rewrite", SHM, MPI_SHM, faster=2, sizes=LARGE),
    Target("pingpong_rewrite", SHM, MPI_SHM),
    Target("pingpong_rewrite", TCP, (*MPI_TCP, "raw-tcp")),
    Target("pingpong_own_memory", SHM, MPI_SHM, faster=2, sizes=LARGE, peer_workload="pingpong"),
    Target("pingpong_own_memory", SHM, MPI_SHM, peer_workload="pingpong"),
    Target("pingpong_own_memory", TCP, MPI_TCP, peer_workload="pingpong"),
    Target("handover", SHM),
    Target("allreduce", SHM, MPI_SHM, slower=2.5, sizes=TINY, ranks=2),
    Target("allreduce", SHM, (*MPI_SHM, "gloo"), faster=2, sizes=LARGE),
    Target("allreduce", SHM, MPI_SHM),
    Target("allreduce", TCP, MPI_TCP, slower=1.5, sizes=range(MIB)),
    Target("allreduce", TCP, (*MPI_TCP, "gloo"), faster=1.2, sizes=range(MIB, 1 << 62)),
    Target("call_roundtrip", SHM, under=10, sizes=TINY),
    *(Target("call_roundtrip", ours, ("ray",)) for ours in (SHM, TCP, POOL)),
    Target("call_rate", SHM, ("ray",), faster=100),
    Target("call_rate_copied", SHM, ("ray",), faster=100, peer_workload="call_rate"),
    Target("call_rate", TCP, ("ray",)),
    Target("call_rate", POOL, ("ray",), faster=10),
    Target("call_rate", POOL, ("process-pool",), faster=1),
    Target("call_queued", SHM, under=500),
    *(
        Target(f"call_under_load_{load}", ours, under=None if load == "idle" else 2000, field="p99")
        for ours in (SHM, TCP)
        for load in ("idle", "put", "fetch")
    ),
    *(
        Target(f"kernel_{op}", "coterie-local", ("numpy",), faster=1)
        for op in ("add", "exp", "sum", "softmax", "topk", "sin", "sort", "layer_norm", "matvec_f32", "push")
    ),
    # Keep-alives and the counting itself make a few calls, so "none" is a bound.
    *(Target(f"{op}_syscalls", SHM, under=0.01) for op in COUNTED),
    *(Target(f"{op}_mallocs", SHM) for op in COUNTED),
    *(Target(f"compile_time_{level}", "coterie", ("asio",), slower=2.5) for level in ("O0", "O2")),
    Target("context_create", "coterie-auto", ("tensorflow",), faster=10),
    Target("cluster_update", "coterie-auto", ("tensorflow",)),
]


@dataclass(frozen=True)
class Outcome:
    target: Target
    shape: tuple[int, int]
    unit: str
    ours: float
    peer: str = ""
    theirs: float = math.nan
    # How many times as fast as the peer, in each turn that both ran.
    speeds: tuple[float, ...] = ()

    @property
    def speed(self) -> float:
        """The machine's state drifts, so only figures of one turn are divided."""
        return median(self.speeds) if self.speeds else math.nan

    @property
    def label(self) -> str:
        workload, (ranks, size) = self.target.workload, self.shape
        parts = [workload if self.target.field == "value" else f"{workload} {self.target.field}"]
        if self.target.ours in (SHM, TCP, POOL, "coterie-python"):
            parts.append(self.target.ours.removeprefix("coterie-"))
        if workload.startswith("allreduce"):
            parts.append(f"{ranks} ranks")
        if workload.startswith(("pingpong", "handover", "allreduce", "call")) and size:
            parts.append(size_text(size))
        return ", ".join(parts)

    @property
    def met(self) -> bool | None:
        if self.target.under is not None:
            return self.ours < self.target.under
        return self.speed >= self.target.least_speed if self.target.least_speed and self.peer else None


def judge(rows: list[Row], target: Target, own_rows: list[Row], shape: tuple[int, int]) -> Outcome:
    unit = own_rows[0]["unit"]
    ours = by_turn(own_rows, shape, target.field)

    def speed(our_figure: float, their_figure: float) -> float:
        return our_figure / their_figure if unit == "ops/s" else their_figure / our_figure

    middle = median(ours.values())
    against = []
    for peer in target.peers:
        theirs = by_turn(select(rows, peer, target.peer_workload or target.workload), shape)
        if each := tuple(speed(ours[turn], theirs[turn]) for turn in ours if turn in theirs):
            against.append(Outcome(target, shape, unit, middle, peer, median(theirs.values()), each))
    return min(against, key=lambda outcome: outcome.speed, default=Outcome(target, shape, unit, middle))


def outcomes(rows: list[Row]) -> list[Outcome]:
    results, judged = [], set()
    for target in TARGETS:
        own_rows = select(rows, target.ours, target.workload)
        for ranks, size in shapes(own_rows):
            key = (target.workload, target.ours, ranks, size)
            if size in target.sizes and target.ranks in (None, ranks) and (target.least_speed or key not in judged):
                judged.add(key)
                results.append(judge(rows, target, own_rows, (ranks, size)))
    order = [(target.workload, target.ours) for target in TARGETS]
    return sorted(results, key=lambda result: (order.index((result.target.workload, result.target.ours)), result.shape))


def cells(outcome: Outcome) -> list[str]:
    target = outcome.target
    peer = ratio = spread = ""
    if outcome.peer:
        power, what = (-1, "time") if target.slower else (1, "speed")
        peer = f"{outcome.peer} {figure_text(outcome.theirs, outcome.unit)}"
        ratio = f"{number_text(outcome.speed**power)}× the {what}"
        each = sorted(speed**power for speed in outcome.speeds)
        spread = f"{number_text(each[0])} to {number_text(each[-1])}" if len(each) > 1 else ""
    verdict = {True: "met", False: "MISSED", None: "no peer ran" if target.least_speed else ""}[outcome.met]
    ours = figure_text(outcome.ours, outcome.unit)
    return [outcome.label, ours, peer, ratio, spread, target.goal_text(outcome.unit), verdict]


def table(results: list[Outcome]) -> str:
    text = markdown([["workload", "Coterie", "best peer", "ratio", "by turn", "target", ""], *map(cells, results)])
    verdicts = [outcome.met for outcome in results if outcome.met is not None]
    return f"{text}\n\n{sum(verdicts)} of {len(verdicts)} targets met"
