"""A worker's log, and its quotas under caps on memory, time and descriptors."""

import contextlib
import json
import os
import re
import resource
import socket
from datetime import datetime
from pathlib import Path

from programs import COTERIE, PATIENCE, Case, Program, cluster_of, eventually, main


def dial(worker: Program) -> socket.socket:
    host, port = worker.address.split(":")
    return socket.create_connection((host, int(port)), timeout=PATIENCE)


def send_junk(worker: Program) -> None:
    with dial(worker) as connection, contextlib.suppress(ConnectionResetError):
        connection.sendall(b"\x1b[2J\n")
        connection.recv(1)


class Logs(Case):
    def test_json_lines_hold_no_secret(self) -> None:
        (self.folder / "key").write_text("open-sesame")
        (self.folder / "other").write_text("open-barley")
        worker = self.worker("--log-format", "json", "--log-level", "debug", "--secret-file", "key")
        self.run_op(worker, "Check", "--attr", "ok=false", "--secret-file", "key", code=1)
        self.run_op(worker, "Check", "--secret-file", "other", code=1)
        eventually(lambda: "secrets" in worker.log())
        self.assertEqual(worker.end(), 0)

        lines = [json.loads(line) for line in worker.log().splitlines()]
        for line in lines:
            self.assertEqual(list(line), ["time", "level", "message"])
            datetime.strptime(line["time"], "%Y-%m-%dT%H:%M:%S.%f%z")
        self.assertEqual({line["level"] for line in lines}, {"info", "warning"})
        self.assertEqual(lines[-1]["message"], "stopping on SIGTERM, once drained")
        self.assertNotIn("open-", worker.log())

    def test_a_failed_start_is_json_too(self) -> None:
        errors = self.coterie("worker", "--log-format", "json", "--secret-file", 'no"\n\x1bne', code=1).stderr
        line = json.loads(errors)
        self.assertEqual(line["level"], "error")
        self.assertIn('no"\\x0a\\x1bne', line["message"])
        self.assertIn("json", self.coterie("worker", "--log-format", "xml", code=2).stderr)

    def test_a_pipe_that_nobody_empties(self) -> None:
        for blocking in (True, False):
            reading, writing = os.pipe()
            self.addCleanup(os.close, reading)
            self.addCleanup(os.close, writing)
            os.set_blocking(writing, False)
            with contextlib.suppress(BlockingIOError):
                while True:
                    os.write(writing, b"x" * 4096)
            os.set_blocking(writing, blocking)
            worker = self.worker(stderr=writing)
            self.run_op(worker)
            self.assertEqual(worker.end(), 0)

    def test_a_file_that_cannot_grow(self) -> None:
        with open("/dev/full", "wb") as full:
            workers = [self.worker(stderr=full), self.worker("--transport", "tcp")]
        resource.prlimit(workers[1].pid, resource.RLIMIT_FSIZE, (1, 1))
        for worker in workers:
            self.run_op(worker)
            self.assertEqual(worker.end(), 0)

    def test_junk_does_not_fill_it(self) -> None:
        worker = self.worker()
        for _ in range(1000):
            send_junk(worker)
        self.assertEqual(worker.end(), 0)
        self.assertIn("does not speak", worker.log())
        self.assertLess(worker.log().count("\n"), 500)
        self.assert_plain(worker.log())


class Quotas(Case):
    def capped_worker(self, *flags: str) -> Program:
        """The cap on memory counts from what it has mapped, since a sanitizer maps terabytes."""
        worker = self.worker("--threads", "1", *flags)
        pages = int(Path(f"/proc/{worker.pid}/statm").read_text().split()[0])
        most = pages * resource.getpagesize() + (512 << 20)
        resource.prlimit(worker.pid, resource.RLIMIT_AS, (most, most))
        resource.prlimit(worker.pid, resource.RLIMIT_CPU, (30, 30))
        return worker

    def crowd(self, worker: Program, size: int) -> list[socket.socket]:
        connections = [dial(worker) for _ in range(size)]
        for connection in connections:
            self.addCleanup(connection.close)
        return connections

    def test_contexts(self) -> None:
        workers = [self.capped_worker("--quota", "contexts=2"), self.worker()]
        clients = [self.stuck_client(*workers) for _ in range(2)]
        refusal = self.run_op(workers[0], "Check", "--connect-timeout", "1h", code=1)
        self.assertIn("the quota contexts is 2", refusal)
        clients[0].kill()
        eventually(lambda: self.report(cluster_of(workers[0]))["tasks"][0]["contexts"] == 1)
        self.run_op(workers[0])
        self.assertEqual(workers[0].end(), 0)
        self.assertRegex(workers[0].log(), "warning: refused a context .*the quota contexts is 2")

    def test_strangers(self) -> None:
        worker = self.capped_worker("--quota", "strangers=16")
        self.crowd(worker, 600)
        self.run_op(worker)
        self.assertLess(len(os.listdir(f"/proc/{worker.pid}/fd")), 100)
        self.assertEqual(worker.end(), 0)
        self.assertIn(len(re.findall("warning: .*the quota strangers is 16", worker.log())), range(1, 10))

    def test_strangers_take_the_last_descriptor(self) -> None:
        worker = self.capped_worker()
        if "libubsan" in Path(f"/proc/{worker.pid}/maps").read_text():
            self.skipTest("UBSan needs a pipe to check a virtual call, and reports a fault if it gets none")
        resource.prlimit(worker.pid, resource.RLIMIT_NOFILE, (64, 64))
        self.crowd(worker, 300)
        self.run_op(worker)
        self.assertEqual(worker.end(), 0)
        self.assertRegex(worker.log(), "no more can be accepted .*quota strangers")

    def test_flags(self) -> None:
        self.assertIn("tensor_bytes, tensor_rank", self.coterie("worker", "--quota", "bytes=1", code=2).stderr)
        self.assertIn("at least 1", self.coterie("worker", "--quota", "strangers=0", code=2).stderr)
        worker = self.worker("--quota", "tensor_bytes=1K", "--quota=handles=1M", program=COTERIE)
        fill = ["Fill", "--attr", "value=1.5", "--attr", "dtype=f32", "-o", "out.npy", "--attr"]
        self.run_op(worker, *fill, "shape=[256]")
        self.assertIn("tensor_bytes", self.run_op(worker, *fill, "shape=[257]", code=1))


if __name__ == "__main__":
    main()
