"""Runs coterie-bench in turns with the peers that are installed, and prints each ratio beside its target."""

import argparse
import json
import re
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from pathlib import Path

import beside
import plots
import rows
import targets
from jobs import COLLECTIVES, CORES, HERE, PEERS, WORKLOADS, Job, JobError, Runner, execute

# TensorFlow is never the best peer, and takes minutes, so it and the workloads that only it runs must be named.
USUAL_PEERS = [peer for peer in PEERS if peer != "tensorflow"]
USUAL_WORKLOADS = [name for name, systems in WORKLOADS.items() if systems != ["coterie-auto", "tensorflow"]]


def names_among(known: Collection[str]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        if unknown := [name for name in text.split(",") if name not in known]:
            raise argparse.ArgumentTypeError(f"'{unknown[0]}' is not one of {', '.join(known)}")
        return text.split(",")

    return names


def sizes(text: str) -> list[int]:
    result = []
    for word in text.split(","):
        match = re.fullmatch(r"(\d+)(?:([KMG])(?:iB)?|B?)", word, re.IGNORECASE)
        size = int(match[1]) * 1024 ** " KMG".index((match[2] or " ").upper()) if match else 0
        if size == 0 or size % 4 != 0:
            raise argparse.ArgumentTypeError(f"'{word}' is not a positive multiple of 4 bytes, such as 4 or 64K")
        result.append(size)
    return result


def counts(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="compare", description=__doc__)
    add = parser.add_argument
    add("--bench", type=Path, default=HERE.parent.parent / "build/bin/coterie-bench", metavar="PROGRAM")
    add("--turns", type=int, default=3, metavar="N", help="default: 3")
    add("--only", type=names_among(WORKLOADS), action="extend", metavar="WORKLOADS", help=", ".join(WORKLOADS))
    add("--against", type=names_among(PEERS), action="extend", metavar="PEERS", help=", ".join(PEERS))
    add("--transport", choices=["tcp", "shm"], help="leave out the jobs that use the other")
    add("--bytes", type=sizes, default="4,64K,1M,64M", metavar="SIZES", help="default: %(default)s")
    add("--own-bytes", type=sizes, default="16,4K,64K,1M,16M", metavar="SIZES", help="for beside_*: %(default)s")
    add("--ranks", type=counts, default="2,4", metavar="COUNTS", help="for collectives; default: %(default)s")
    add("--batch-seconds", type=float, default=0.1, metavar="S", help="default: %(default)s")
    add("--batches", type=int, default=5, metavar="N", help="default: %(default)s")
    add(
        "--rows", type=Path, metavar="FILE", help="where the rows are kept; default: peers.jsonl in the build directory"
    )
    add("--resume", action="store_true", help="keep the rows that are there, and run only the jobs that they lack")
    add("--report", action="store_true", help="run nothing: report on the rows that are there")
    add("--plots", type=Path, metavar="DIR", help="draw the plots into this directory")
    add("--cxx", default="", metavar="COMPILER", help="for compile_time; default: that of the build")
    add("--wrap", default="", metavar="COMMAND", help="run each job under this, such as 'taskset -c 2,3'")
    arguments = parser.parse_args()
    if arguments.turns < 1 or arguments.batches < 1 or not 0.001 <= arguments.batch_seconds <= 60:
        parser.error("--turns and --batches start at 1, and --batch-seconds goes from 0.001 to 60")
    if not all(2 <= ranks <= 64 for ranks in arguments.ranks):
        parser.error("--ranks goes from 2 to 64")
    arguments.bench = arguments.bench.resolve()
    if not arguments.report and not arguments.bench.is_file():
        parser.error(f"there is no {arguments.bench}: use ./dev bench --peers, or give --bench")
    arguments.rows = arguments.rows or arguments.bench.parent.parent / "peers.jsonl"
    return arguments


def say(text: str) -> None:
    print(f"compare: {text}", file=sys.stderr, flush=True)


def plan(arguments: argparse.Namespace) -> list[Job]:
    """The jobs of one turn."""
    peers = arguments.against or USUAL_PEERS
    if missing := [peer for peer in peers if not PEERS[peer][0].exists()]:
        problem = f"not installed: {', '.join(missing)} (see {HERE / 'setup'})"
        if arguments.against:
            raise ValueError(problem)
        say(problem)
    other_transport = {"tcp": ("-shm", "-default", "-ucx"), "shm": ("-tcp",)}.get(arguments.transport, ())
    return [
        Job(workload, system, ranks)
        for workload, systems in WORKLOADS.items()
        if workload in (arguments.only or USUAL_WORKLOADS)
        for ranks in (arguments.ranks if workload in COLLECTIVES else [2])
        for system in systems
        if system not in PEERS or (system in peers and system not in missing)
        if not system.endswith(other_transport)
        # MPICH's ranks never yield, so each call would take several of the scheduler's time slices.
        if not (system.startswith("mpich") and ranks > CORES)
    ]


def take_turns(arguments: argparse.Namespace, runner: Runner) -> int:
    """Adds each job's rows to the file as soon as it ends. Gives the number of jobs that failed."""
    jobs = plan(arguments)
    try:
        execute(runner.isolated(["true"]))
    except JobError as error:
        raise ValueError(f"this needs unshare, ip, and either root or user namespaces: {error}") from error

    path: Path = arguments.rows
    if path.is_file() and not arguments.resume:
        say(f"the earlier rows are now in {path.replace(f'{path}.old')}")
    path.touch()
    done = {(row["turn"], row.get("job")) for row in rows.load(path)}
    failures = 0
    start = time.monotonic()
    for turn in range(1, arguments.turns + 1):
        # Every other turn goes backwards, so that no system always follows another.
        for number, job in enumerate(jobs if turn % 2 else reversed(jobs), 1):
            if (turn, str(job)) in done:
                continue
            say(f"{time.monotonic() - start:4.0f} s, turn {turn}/{arguments.turns}, job {number}/{len(jobs)}: {job}")
            try:
                lines = [json.dumps(row | {"turn": turn, "job": str(job)}) + "\n" for row in runner.run(job)]
            except JobError as error:
                failures += 1
                say(f"FAILED: {job}: {error}")
                continue
            with path.open("a") as file:
                file.write("".join(lines))
    return failures


def main() -> int:
    arguments = parse_arguments()
    failures = 0
    if not arguments.report:
        with tempfile.TemporaryDirectory(prefix="coterie-peers-") as scratch:
            runner = Runner(
                bench=arguments.bench,
                scratch=Path(scratch),
                sizes=arguments.bytes,
                own_sizes=arguments.own_bytes,
                ranks=arguments.ranks,
                batch_seconds=arguments.batch_seconds,
                batches=arguments.batches,
                compiler=arguments.cxx,
                wrapper=arguments.wrap,
            )
            failures = take_turns(arguments, runner)

    measured = rows.load(arguments.rows)
    results = targets.outcomes(measured)
    print("\n\n".join(filter(None, [targets.table(results) if results else "", beside.report(measured)])), flush=True)
    say(f"the rows are in {arguments.rows}")
    if arguments.plots:
        for path in plots.draw(measured, results, arguments.plots):
            say(f"drew {path}")
    if failures:
        say(f"{failures} of the jobs failed; --resume tries them again")
    return 1 if failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, ValueError) as problem:
        sys.exit(f"compare: {problem}")
    except KeyboardInterrupt:
        say("interrupted; --resume goes on from here")
        sys.exit(130)
