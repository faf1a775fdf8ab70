"""`coterie status`, against workers that are alive, dead, frozen and stuck."""

import json
import os
import pty
import shutil
import signal
import socket
import subprocess
import unittest

from programs import (
    COTERIE,
    CUSTOM,
    ODD_NAME,
    PATIENCE,
    Case,
    Option,
    Program,
    Report,
    cluster_of,
    eventually,
    main,
    read_line,
    task,
)


def holdups(report: Report) -> list[tuple[str, list[str], list[str]]]:
    return [(holdup["kind"], holdup["tasks"], holdup["awaited_by"]) for holdup in report["holdups"]]


class Tasks(Case):
    def test_holdings_and_links(self) -> None:
        workers = [self.worker("--transport", "tcp"), self.worker()]
        self.stuck_client(*workers)
        cluster = cluster_of(*workers)
        report = self.report(cluster)
        self.assertEqual(list(report), ["time", "tasks"])
        version = self.coterie("--version").stdout.split()[1]
        for index, status in enumerate(report["tasks"]):
            self.assertEqual((status["task"], status["address"]), (task(index), workers[index].address))
            self.assertEqual((status["alive"], status["state"], status["version"]), (True, "alive", version))
            self.assertEqual((status["contexts"], status["bytes"]), (1, 4096))
        second = report["tasks"][1]
        self.assertEqual(second["handles"], 1)
        paths = {link["peer"]: (link["transport"], link["encrypted"]) for link in second["links"]}
        self.assertEqual(paths, {"/job:client/replica:0/task:0": ("shm", False), task(0): ("tcp", False)})

        table = self.status(cluster)
        self.assertRegex(table, r"^TASK +ADDRESS +STATE +VERSION +UPTIME +CONTEXTS +HANDLES +BYTES +PENDING +LINKS\n")
        self.assertRegex(table, rf"task:1 +{workers[1].address} +alive +{version} +\S+ +1 +1 +4.0 KiB +0 +1 shm, 1 tcp")
        self.assertRegex(table, rf"task:1 +/job:worker/task:0 +{second['links'][0]['context']} +tcp +\d+ B\n")

    def test_dead_and_frozen(self) -> None:
        alive, dead, frozen = (self.worker() for _ in range(3))
        dead.end(signal.SIGKILL)
        frozen.freeze()
        self.assertRegex(
            self.status(cluster_of(alive, dead), code=3), r"task:0 .* alive .*\n.*task:1 .* down .*refused"
        )
        self.assertRegex(self.status(cluster_of(frozen), "--timeout", "200ms", code=3), "silent .* within 200 ms")

        def states() -> list[str]:
            tasks = self.report(cluster_of(alive, dead, frozen), "--timeout", "1", code=3)["tasks"]
            self.assertEqual((tasks[2]["alive"], tasks[2]["error"]["code"]), (False, "deadline_exceeded"))
            return [status["state"] for status in tasks]

        eventually(lambda: states() == ["alive", "down", "silent"])

        # It now meets the connections that were given up on.
        frozen.send_signal(signal.SIGCONT)
        self.status(cluster_of(frozen))
        self.assertEqual(frozen.end(), 0)
        self.assertNotIn("warning", frozen.log())

    def test_questions_leave_nothing_behind(self) -> None:
        worker = self.worker("--log-level", "debug", "--quota", "contexts=1", "--quota", "strangers=1")

        def descriptors() -> int:
            return len(os.listdir(f"/proc/{worker.pid}/fd"))

        before = descriptors()
        for _ in range(5):
            self.assertEqual(self.report(cluster_of(worker))["tasks"][0]["links"], [])
        eventually(lambda: descriptors() <= before)
        self.assertEqual(worker.end(), 0)
        self.assertRegex(worker.log(), r"^\S+ info: stopping on SIGTERM, once drained\n$")

    def test_secret(self) -> None:
        (self.folder / "key").write_text("open-sesame")
        cluster = cluster_of(self.worker("--secret-file", "key"))
        self.assertRegex(self.status(cluster, code=3), "refused .*secret")
        self.assertIn("alive", self.status(cluster, "--secret-file", "key"))

    @unittest.skipUnless(shutil.which("openssl"), "openssl is not installed")
    def test_tls(self) -> None:
        request = "req -x509 -newkey ed25519 -nodes -keyout key.pem -out own.pem -days 1 -subj /CN=task"
        words = ["openssl", *request.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
        subprocess.run(words, cwd=self.folder, capture_output=True, check=True)
        files = {"certificate": "own.pem", "key": "key.pem", "authority": "own.pem"}
        flags = [f"--tls-{role}={file}" for role, file in files.items()]
        worker = self.worker("--transport", "tcp", *flags)
        self.run_op(worker, "Check", "--attr", "ok=true", *flags)
        self.start(COTERIE, "run", "--cluster", cluster_of(worker), "--on", "/task:0", "Hang", *flags)
        self.assertEqual(worker.line(), "hanging")
        self.assertIn("1 tcp+tls", self.status(cluster_of(worker), *flags))
        self.assertRegex(self.status(cluster_of(worker), code=3), "refused .*TLS")

    def test_cluster_of_the_environment(self) -> None:
        config = self.coterie("cluster", cluster_of(self.worker())).stdout
        done = self.coterie("status", "--timeout", str(PATIENCE), env=os.environ | {"TF_CONFIG": config})
        self.assertIn("alive", done.stdout)
        self.assertIn("--cluster", self.coterie("status", code=1, env={}).stderr)
        self.assertIn("TF_CONFIG", self.coterie("status", code=1, env={"TF_CONFIG": "{"}).stderr)
        ranks = {"COTERIE_RANK": "0", "COTERIE_SIZE": "2", "COTERIE_MEET_AT": "127.0.0.1:1"}
        self.assertIn("not their addresses", self.coterie("status", code=1, env=ranks).stderr)

    def test_bad_flags(self) -> None:
        self.assertIn("--watch", self.coterie("status", "--watch", "0", code=2).stderr)
        self.assertIn("--timeout", self.coterie("status", "--timeout", "soon", code=2).stderr)


class Waits(Case):
    def stuck_peers(self, scene: str) -> tuple[str, dict[int, int]]:
        """The cluster, and each rank's process."""
        launcher = self.start(COTERIE, "launch", "-n", "3", "--grace", "1ms", "--", CUSTOM, "stuck-peer", scene)
        self.addCleanup(launcher.end)
        places = [launcher.line().split()[-3:] for _ in range(3)]
        return places[0][2], {int(rank): int(process) for rank, process, _ in places}

    def test_none(self) -> None:
        cluster = cluster_of(self.worker())
        self.assertIn("No task that answered is waiting", self.status(cluster, "--waits"))
        report = self.report(cluster, "--waits")
        self.assertEqual((report["holdups"], report["tasks"][0]["waits"]), ([], []))

    def test_receive(self) -> None:
        workers = [self.worker(), self.worker()]
        self.stuck_client(*workers)
        cluster = cluster_of(*workers)
        eventually(lambda: holdups(self.report(cluster, "--waits")) == [("idle", [task(1)], [task(0)])])
        waits = self.report(cluster, "--waits")["tasks"][0]["waits"]
        (receive,) = (wait for wait in waits if wait["kind"] == "receive")
        self.assertEqual((receive["what"], receive["awaited"]), (f"channel '{ODD_NAME}'", [task(1)]))
        self.assertTrue(any(wait["what"].startswith("Twice") for wait in waits))

        def waited() -> float:
            return float(self.report(cluster, "--waits")["tasks"][0]["waits"][0]["waited_seconds"])

        first = waited()
        eventually(lambda: waited() > first)

        text = self.status(cluster, "--waits")
        self.assertIn(f"/job:worker/task:1  channel '{ODD_NAME}'\n", text)
        self.assertRegex(text, r"task:1 has held up /job:worker/task:0 for \S+, and waits for nobody.*\n$")

    def test_collective(self) -> None:
        cluster, processes = self.stuck_peers("collective")

        def blames(kind: str, *flags: str, code: int = 0) -> bool:
            report = self.report(cluster, "--waits", *flags, code=code)
            waiting = [[wait["what"] for wait in status.get("waits", [])] for status in report["tasks"]]
            stuck = ["all_reduce, number 2 of group 'all'"]
            return waiting == [stuck, stuck, []] and [found[:2] for found in holdups(report)] == [(kind, [task(2)])]

        eventually(lambda: blames("idle"))
        self.assertRegex(self.status(cluster, "--waits"), r"task:0 +peers +- +collective +/job:worker/task:\d")
        os.kill(processes[2], signal.SIGSTOP)
        eventually(lambda: blames("no_answer", "--timeout", "1", code=3))

    def test_cycle(self) -> None:
        cluster, _ = self.stuck_peers("ring")
        eventually(lambda: holdups(self.report(cluster, "--waits")) == [("cycle", [task(0), task(1), task(2)], [])])
        self.assertIn("Cycle: /job:worker/task:0,1,2 have waited for each other", self.status(cluster, "--waits"))


class Watch(Case):
    def watch(self, cluster: str, *flags: str, **options: Option) -> Program:
        return self.start(COTERIE, "status", "--cluster", cluster, "--timeout", str(10 * PATIENCE), *flags, **options)

    def test_json_follows_a_death(self) -> None:
        worker = self.worker()
        watch = self.watch(cluster_of(worker), "--watch", "50ms", "--json")
        self.assertTrue(json.loads(watch.line())["tasks"][0]["alive"])
        worker.end(signal.SIGKILL)
        eventually(lambda: json.loads(watch.line())["tasks"][0]["state"] == "down")
        self.assertEqual((watch.end(signal.SIGINT), watch.log()), (0, ""))

    def test_appends_to_a_pipe_until_it_closes(self) -> None:
        cluster = cluster_of(self.worker())
        watch = self.watch(cluster, "--watch", "--waits")
        lines: list[str] = []
        while sum(line.startswith("TASK") for line in lines) < 2:
            lines.append(watch.line())
        self.assert_plain("".join(lines))

        slow = self.watch(cluster, "--watch", "1h")
        slow.line()
        for ending in (watch, slow):
            assert ending.stdout is not None
            ending.stdout.close()
            self.assertEqual((ending.wait(PATIENCE), ending.log()), (0, ""))

    def test_redraws_a_terminal(self) -> None:
        screen, terminal = pty.openpty()
        self.addCleanup(os.close, screen)
        self.addCleanup(os.close, terminal)
        environment = os.environ | {"TERM": "xterm"}
        watch = self.watch(cluster_of(self.worker()), "--watch=0.05", stdout=terminal, env=environment)
        for _ in range(2):
            self.assertTrue(read_line(screen).startswith("\x1b[H\x1b[J"))
            self.assertTrue(read_line(screen).startswith("TASK"))
            self.assertIn("alive", read_line(screen))
        self.assertEqual(watch.end(signal.SIGINT), 0)

    def test_ends_while_a_task_is_silent(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as silent:
            silent.settimeout(PATIENCE)
            watch = self.watch(f"worker=127.0.0.1:{silent.getsockname()[1]}", "--watch")
            with silent.accept()[0]:
                self.assertEqual((watch.end(signal.SIGINT), watch.log()), (0, ""))

    def test_full_disk(self) -> None:
        with open("/dev/full", "wb") as full:
            watch = self.watch(cluster_of(self.worker()), "--watch", stdout=full)
        self.assertEqual(watch.wait(PATIENCE), 1)
        self.assertIn("standard output", watch.log())


if __name__ == "__main__":
    main()
