"""What the tests of `coterie` as real processes share. Each takes the paths of `coterie` and `custom_worker`."""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
Option = Any  # of `subprocess.Popen`
Report = dict[str, Any]

COTERIE, CUSTOM = (str(Path(path).resolve()) for path in sys.argv[1:3])
# Only a hang takes this long.
PATIENCE = 60
# `odd_name` of stuck_jobs.hpp, as plain text.
ODD_NAME = 'odd\\x0a\\x1b[2J"\\ \\xc2\\x9b\\xff é'


def task(index: int) -> str:
    return f"/job:worker/replica:0/task:{index}"


def eventually(attempt: Callable[[], T | None]) -> T:
    """The first answer that is true, for what nothing announces."""
    deadline = time.monotonic() + PATIENCE
    while not (answer := attempt()):
        if time.monotonic() > deadline:
            raise AssertionError("the condition never came to hold")
        time.sleep(0.05)
    return answer


def read_line(descriptor: int) -> str:
    line = b""
    while not line.endswith(b"\n"):
        byte = os.read(descriptor, 1) if select.select([descriptor], [], [], PATIENCE)[0] else b""
        if not byte:
            raise AssertionError(f"no whole line came, only {line!r}")
        line += byte
    return line.decode().rstrip("\r\n")


class Program(subprocess.Popen[bytes]):
    """A process whose standard error goes to a file, unless it is given another."""

    address = ""  # a worker's

    def __init__(self, command: list[str], log: Path, **options: Option) -> None:
        self.log_file = log
        with log.open("wb") as errors:
            options.setdefault("stdout", subprocess.PIPE)
            options.setdefault("stderr", errors)
            super().__init__(command, cwd=log.parent, **options)

    def line(self) -> str:
        assert self.stdout is not None
        return read_line(self.stdout.fileno())

    def log(self) -> str:
        return self.log_file.read_bytes().decode()

    def freeze(self) -> None:
        self.send_signal(signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)

    def end(self, number: int = signal.SIGTERM) -> int:
        self.send_signal(number)
        return self.wait(PATIENCE)


class Case(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.started = 0

    def start(self, *command: str, **options: Option) -> Program:
        self.started += 1
        program = Program(list(command), self.folder / f"{self.started}.log", **options)
        self.addCleanup(program.__exit__, None, None, None)
        self.addCleanup(program.kill)
        return program

    def worker(self, *flags: str, program: str = CUSTOM, **options: Option) -> Program:
        worker = self.start(program, "worker", *flags, **options)
        greeting, _, worker.address = worker.line().rpartition(" ")
        self.assertEqual(greeting, "listening on")
        return worker

    def stuck_client(self, *workers: Program, keep_alive: float = 600) -> Program:
        client = self.start(CUSTOM, "stuck-client", cluster_of(*workers), str(keep_alive))
        self.assertEqual(client.line(), "stuck")
        return client

    def coterie(self, *words: str, code: int = 0, **options: Option) -> "subprocess.CompletedProcess[str]":
        done = subprocess.run(
            [COTERIE, *words],
            cwd=self.folder,
            capture_output=True,
            encoding="utf-8",
            timeout=PATIENCE,
            check=False,
            **options,
        )
        self.assertEqual(done.returncode, code, done)
        return done

    def run_op(self, worker: Program, *words: str, code: int = 0) -> str:
        """By default one that succeeds. Gives what went to standard error."""
        place = ["--cluster", cluster_of(worker), "--on", "/task:0"]
        return self.coterie("run", *place, *(words or ["Check", "--attr", "ok=true"]), code=code).stderr

    def status(self, cluster: str, *flags: str, code: int = 0) -> str:
        patient = [] if "--timeout" in flags else ["--timeout", str(PATIENCE)]
        done = self.coterie("status", "--cluster", cluster, *patient, *flags, code=code)
        self.assertEqual(done.stderr, "")
        self.assert_plain(done.stdout)
        return done.stdout

    def report(self, cluster: str, *flags: str, code: int = 0) -> Report:
        return dict(json.loads(self.status(cluster, "--json", *flags, code=code)))

    def assert_plain(self, text: str) -> None:
        self.assertTrue(text.replace("\n", "").isprintable(), repr(text))


def cluster_of(*workers: Program) -> str:
    return "worker=" + ",".join(worker.address for worker in workers)


def main() -> None:
    """Exits with 77, which counts as skipped, if every test was."""
    for name in [name for name in os.environ if name.startswith("COTERIE_") or name == "TF_CONFIG"]:
        del os.environ[name]
    result = unittest.main(argv=sys.argv[:1] + sys.argv[3:], exit=False, verbosity=2).result
    if not result.wasSuccessful():
        sys.exit(1)
    sys.exit(77 if len(result.skipped) >= result.testsRun else 0)
