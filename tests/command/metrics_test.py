"""`coterie worker --metrics`, read by this script, by promtool and by Prometheus."""

import http.client
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import unittest
import urllib.parse
from pathlib import Path

from programs import COTERIE, ODD_NAME, PATIENCE, Case, Option, Program, Report, eventually, main

BUILT = os.environ.get("HAS_PROMETHEUS_CPP", "true") == "true"


def get(address: str, path: str) -> tuple[int, str]:
    connection = http.client.HTTPConnection(address, timeout=PATIENCE)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def scrape(address: str) -> dict[str, float]:
    lines = [line.rpartition(" ") for line in get(address, "/metrics")[1].splitlines() if not line.startswith("#")]
    return {series: float(value) for series, _, value in lines}


class Measured(Case):
    def measured_worker(self, *flags: str, **options: Option) -> tuple[Program, str]:
        worker = self.worker("--metrics", "127.0.0.1:0", *flags, **options)
        greeting, _, address = worker.line().rpartition(" ")
        self.assertEqual(greeting, "metrics on")
        return worker, address

    def exercise(self, worker: Program, address: str) -> None:
        self.run_op(worker)
        self.run_op(worker, "Check", "--attr", "ok=false", code=1)
        self.run_op(worker, os.fsdecode(b'odd\n\x1b[2J"\\ \xc2\x9b\xff \xc3\xa9'))
        eventually(lambda: sum(n for series, n in scrape(address).items() if series.startswith("coterie_ops")) == 3)


@unittest.skipIf(BUILT, "this build has prometheus-cpp")
class Lacking(Case):
    def test_the_flag_says_what_is_missing(self) -> None:
        done = self.coterie("worker", "--metrics", "127.0.0.1:0", code=1)
        self.assertEqual(done.stdout, "")
        self.assertIn("--metrics: this build has no prometheus-cpp", done.stderr)


@unittest.skipUnless(BUILT, "this build has no prometheus-cpp")
class Endpoint(Measured):
    def test_from_the_first_moment_to_a_clean_stop(self) -> None:
        worker, address = self.measured_worker(program=COTERIE)
        self.assertEqual(scrape(address)["coterie_contexts"], 0)
        self.assertEqual(get(address, "/")[0], 404)
        self.assertEqual(worker.end(), 0)

    def test_ops(self) -> None:
        worker, address = self.measured_worker()
        self.exercise(worker, address)
        series = scrape(address)
        self.assertEqual(series['coterie_ops_total{op="Check"}'], 2)
        self.assertEqual(series['coterie_op_failures_total{op="Check"}'], 1)
        self.assertEqual(series['coterie_op_run_seconds_bucket{op="Check",le="+Inf"}'], 2)
        self.assertEqual(series["coterie_contexts_started_total"], 3)
        self.assertEqual(series[f"coterie_ops_total{{op={json.dumps(ODD_NAME, ensure_ascii=False)}}}"], 1)
        self.assert_plain(get(address, "/metrics")[1])

    def test_a_frozen_client(self) -> None:
        worker, address = self.measured_worker()
        self.stuck_client(worker, self.worker(), keep_alive=10).freeze()
        eventually(lambda: scrape(address)["coterie_lease_expiries_total"] == 1)
        series = scrape(address)
        self.assertEqual((series["coterie_contexts"], series["coterie_contexts_broken_total"]), (0, 0))
        self.assertEqual((series["coterie_received_bytes_total"], series["coterie_sent_bytes_total"]), (4096, 4096))

    def test_a_taken_port(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as taken:
            port = taken.getsockname()[1]
            done = self.coterie("worker", "--metrics", f"127.0.0.1:{port}", code=1)
        self.assertEqual(done.stdout, "")
        self.assertRegex(done.stderr, f"^coterie worker: --metrics: .*port {port} is taken\n$")
        self.assertIn("--metrics", self.coterie("worker", "--metrics", "9090", code=2).stderr)

    def test_a_child_inherits_nothing(self) -> None:
        worker, address = self.measured_worker()
        process = Path(f"/proc/{worker.pid}")

        def ignores_broken_pipes() -> bool:
            (mask,) = re.findall(r"SigIgn:\s*(\w+)", (process / "status").read_text())
            return int(mask, 16) >> (signal.SIGPIPE - 1) & 1 == 1

        scrape(address)
        eventually(lambda: not ignores_broken_pipes())
        self.run_op(worker, "ListFiles")
        inherited = (self.folder / "inherited").read_text()
        self.assertIn("1 -> ", inherited)
        self.assertEqual(re.findall(r" (?:[3-9]|\d\d+) -> socket:", inherited), [])


@unittest.skipUnless(BUILT, "this build has no prometheus-cpp")
class Tools(Measured):
    @unittest.skipUnless(shutil.which("promtool"), "promtool is not installed")
    def test_promtool(self) -> None:
        worker, address = self.measured_worker()
        self.exercise(worker, address)
        text = get(address, "/metrics")[1]
        done = subprocess.run(["promtool", "check", "metrics"], input=text.encode(), capture_output=True, check=False)
        self.assertEqual((done.returncode, done.stdout + done.stderr), (0, b""))

    @unittest.skipUnless(shutil.which("prometheus"), "prometheus is not installed")
    def test_prometheus(self) -> None:
        worker, address = self.measured_worker()
        self.exercise(worker, address)
        job = {"job_name": "coterie", "scrape_interval": "1s", "static_configs": [{"targets": [address]}]}
        (self.folder / "config.yml").write_text(json.dumps({"scrape_configs": [job]}))
        flags = ["--config.file=config.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"]
        prometheus = self.start("prometheus", *flags)
        (api,) = eventually(lambda: re.findall(r'"Listening on".* address=(127\.0\.0\.1:\d+)', prometheus.log()))

        def query(expression: str) -> list[Report]:
            code, text = get(api, "/api/v1/query?" + urllib.parse.urlencode({"query": expression}))
            return json.loads(text)["data"]["result"] if code == http.client.OK else []

        counts = {found["metric"]["op"]: found["value"][1] for found in eventually(lambda: query("coterie_ops_total"))}
        self.assertEqual(counts, {"Check": "2", ODD_NAME: "1"})
        (median,) = query('histogram_quantile(0.5, coterie_op_run_seconds_bucket{op="Check"})')
        self.assertGreater(float(median["value"][1]), 0)


if __name__ == "__main__":
    main()
