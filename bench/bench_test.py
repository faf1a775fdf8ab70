"""usage: bench_test.py COTERIE_BENCH COTERIE [unittest's options]

What coterie-bench and the comparison do besides measuring. No test depends on a time.
"""

import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

BENCH, COTERIE = sys.argv[1:3]
BRIEFLY = [BENCH, "--brief", "--json", "--no-progress", "--coterie", COTERIE]
COMPARE = str(Path(__file__).parent / "peers/compare")


def run(*command: str, **environment: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, env=os.environ | environment, capture_output=True, encoding="utf-8", check=False)


class Bench(unittest.TestCase):
    def rows(self, *command: str, **environment: str) -> list[dict[str, Any]]:
        done = run(*command, **environment)
        self.assertEqual(done.returncode, 0, done.stderr)
        return [json.loads(line[line.index("{") :]) for line in done.stdout.splitlines()]

    def refused(self, message: str, *options: str, **environment: str) -> None:
        done = run(*BRIEFLY, *options, **environment)
        self.assertNotEqual(done.returncode, 0)
        self.assertIn(message, done.stderr)

    def test_filters_choose_the_rows(self) -> None:
        rows = self.rows(*BRIEFLY, "--only=allreduce", "--ranks=3", "--bytes=12,1K")
        expected = [(peer, 3, size) for peer in ("coterie-tcp", "coterie-shm") for size in (12, 1024)]
        self.assertEqual([(row["peer"], row["ranks"], row["bytes"]) for row in rows], expected)
        for row in rows:
            self.assertTrue(0 < row["p50"] <= row["p99"])

    def test_bad_options_are_explained(self) -> None:
        self.refused("multiple of 4", "--bytes=6")
        self.refused("multiple of 4", "--bytes=-4")
        self.refused("--launched", "--only=allreduce", "--cluster=worker=127.0.0.1:1")

    def test_tls_with_certificates_of_its_own(self) -> None:
        workloads = ["op_roundtrip", "op_throughput", "pingpong", "allreduce", "put_fetch"]
        options = ["--only=" + ",".join(workloads), "--transport=tls", "--bytes=300K", "--ranks=2"]
        with tempfile.TemporaryDirectory() as scratch:
            rows = self.rows(*BRIEFLY, *options, TMPDIR=scratch)
            self.assertEqual(list(Path(scratch).iterdir()), [])
        self.assertEqual({row["peer"] for row in rows}, {"coterie-tls"})
        self.assertLessEqual(set(workloads), {row["workload"] for row in rows})
        self.refused("COTERIE_TLS_CERTIFICATE", "--transport=tls", "--cluster=worker=127.0.0.1:1")

    def test_a_cluster_of_the_user(self) -> None:
        secret = {"COTERIE_SECRET": "the secret of this test"}
        command = [COTERIE, "worker", "--listen=127.0.0.1:0", "--log-level=error"]
        with subprocess.Popen(command, env=os.environ | secret, stdout=subprocess.PIPE, text=True) as worker:
            try:
                assert worker.stdout
                cluster = "--cluster=ps=7@" + worker.stdout.readline().split()[-1]
                rows = self.rows(*BRIEFLY, cluster, "--only=put_fetch", "--bytes=8", **secret)
                self.assertEqual((rows[0]["peer"], rows[0]["workload"]), ("coterie-auto", "put_fetch"))
                self.refused("needs 2 workers", cluster, "--only=context_create", **secret)
                self.refused("coterie-bench worker", cluster, "--only=user_op", **secret)
            finally:
                worker.terminate()

    def test_ranks_of_a_launcher(self) -> None:
        rows = self.rows(COTERIE, "launch", "-n", "3", "--", *BRIEFLY, "--launched", "--bytes=8")
        times = [(row["workload"], row["ranks"]) for row in rows if row["unit"] == "us"]
        rallies = ["pingpong", "pingpong_rewrite", "pingpong_own_memory", "handover"]
        self.assertEqual(times, [*((name, 2) for name in rallies), ("allreduce", 3), ("allreduce_own_memory", 3)])


class Comparison(unittest.TestCase):
    def test_medians_of_ratios_meet_or_miss_their_targets(self) -> None:
        turns: dict[tuple[str, str, int, str], list[float]] = {
            ("coterie-tcp", "allreduce", 1 << 20, "us"): [100, 900, 110],
            ("openmpi-tcp", "allreduce", 1 << 20, "us"): [500, 500, 500],
            ("gloo", "allreduce", 1 << 20, "us"): [121, 90, 400],
            ("coterie-tcp", "allreduce", 4, "us"): [14],
            ("openmpi-tcp", "allreduce", 4, "us"): [10],
            ("coterie-shm", "op_throughput", 16, "ops/s"): [4e6],
            ("torch-rpc", "op_throughput", 16, "ops/s"): [2000],
            ("coterie-shm", "op_roundtrip", 16, "us"): [3],
            ("coterie-shm", "pingpong_own_memory", 1 << 20, "us"): [100],
            ("openmpi-shm", "pingpong", 1 << 20, "us"): [300],
            ("openmpi-default", "pingpong", 1 << 20, "us"): [150],
        }
        rows = [
            {"peer": peer, "workload": workload, "bytes": size, "ranks": 2, "value": value, "unit": unit, "turn": turn}
            for (peer, workload, size, unit), values in turns.items()
            for turn, value in enumerate(values, 1)
        ]
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "rows.jsonl")
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
            done = run(COMPARE, "--report", f"--rows={path}", f"--plots={scratch}", PYTHONUTF8="1")
            self.assertEqual(done.returncode, 0, done.stderr)
            drawn = {
                plot.name: list(ElementTree.parse(plot).getroot().itertext()) for plot in path.parent.glob("*.svg")
            }

        lines = [[cell.strip() for cell in line.split("|")] for line in done.stdout.splitlines()[2:-2]]
        self.assertEqual(
            [(line[1], line[3], line[4], line[5], line[7]) for line in lines],
            [
                ("op_roundtrip, shm", "", "", "", "no peer ran"),
                ("op_throughput, shm", "torch-rpc 2,000 ops/s", "2,000× the speed", "", "met"),
                ("pingpong_own_memory, shm, 1 MiB", "openmpi-default 150 µs", "1.5× the speed", "", "MISSED"),
                ("allreduce, tcp, 2 ranks, 4 B", "openmpi-tcp 10 µs", "1.4× the time", "", "met"),
                ("allreduce, tcp, 2 ranks, 1 MiB", "gloo 121 µs", "1.21× the speed", "0.1 to 3.64", "met"),
            ],
        )
        self.assertEqual(sorted(drawn), ["allreduce.svg", "ratios.svg"])
        self.assertIn("110 µs", drawn["allreduce.svg"])
        self.assertIn("1.21×", drawn["ratios.svg"])

    def test_own_memory_is_compared_with_the_best_peer_in_each_row(self) -> None:
        speeds = {("openmpi-shm", 16): 0.5, ("mpich-shm", 16): 2, ("openmpi-shm", 4096): 8, ("mpich-shm", 4096): 4.5}
        common = {"workload": "beside_mpi", "operation": "allreduce", "mode": "coroutine", "ranks": 2, "unit": "us"}
        rows = [
            common | {"peer": peer, "bytes": size, "speed": speed * turn / 2, "value": 1, "turn": turn}
            for (peer, size), speed in speeds.items()
            for turn in (1, 2, 30)
        ]
        with tempfile.NamedTemporaryFile("w") as file:
            file.write("".join(json.dumps(row) + "\n" for row in rows))
            file.flush()
            done = run(COMPARE, "--report", f"--rows={file.name}")
        lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in done.stdout.splitlines()]
        self.assertIn(["allreduce", "0.5 openmpi-shm", "4.5 mpich-shm"], lines)
        self.assertEqual(lines[-1], ["shm, 2 ranks, coroutine", "3", "2", "1.5", "0", "1.2", "met"])


unittest.main(argv=[sys.argv[0], *sys.argv[3:]])
