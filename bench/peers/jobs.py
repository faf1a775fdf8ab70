"""The command that runs each workload on each system, and the namespaces that it runs in."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from rows import Row, summarise

HERE = Path(__file__).resolve().parent
HOME = Path(os.environ.get("PEERS_HOME") or Path.home() / ".cache/coterie-peers").resolve()
CORES = len(os.sched_getaffinity(0))

BOTH = ["coterie-shm", "coterie-tcp"]
MPI_SHM = ["openmpi-shm", "openmpi-default"]
# Who runs each workload, in an order that keeps those who are compared close in time.
WORKLOADS = {
    "op_roundtrip": [*BOTH, "torch-rpc", "tensorflow"],
    "op_throughput": [*BOTH, "torch-rpc", "tensorflow"],
    "pingpong": ["torch-rpc", "coterie-shm", *MPI_SHM, "raw-tcp", "coterie-tcp", "openmpi-tcp", "gloo"],
    "pingpong_own_memory": BOTH,
    "pingpong_rewrite": ["coterie-shm", *MPI_SHM, "raw-tcp", "coterie-tcp", "openmpi-tcp"],
    "handover": ["coterie-shm"],
    "allreduce": ["coterie-shm", *MPI_SHM, "gloo", "coterie-tcp", "openmpi-tcp"],
    "call_under_load": BOTH,
    "kernels": ["coterie-local", "numpy"],
    "costs": ["coterie-shm"],
    "compile_time": ["coterie", "asio"],
    "context_create": ["coterie-auto", "tensorflow"],
    "cluster_update": ["coterie-auto", "tensorflow"],
}
# The program that each peer needs, and for those that are driven from Python, the script.
PEERS = {
    "openmpi-shm": (HOME / "mpi/bin/mpirun", ""),
    "openmpi-default": (HOME / "mpi/bin/mpirun", ""),
    "openmpi-tcp": (HOME / "mpi/bin/mpirun", ""),
    "raw-tcp": (HERE / "raw_tcp.c", ""),
    "gloo": (HOME / "torch/bin/python", "torch_gloo.py"),
    "torch-rpc": (HOME / "torch/bin/python", "torch_rpc.py"),
    "numpy": (HOME / "torch/bin/python", "numpy_kernels.py"),
    "tensorflow": (HOME / "tf/bin/python", "tf_eager.py"),
    "asio": (HERE / "compile_time.py", ""),
}

# Some peers listen on every address whatever they are told, so a job's network has only 127.0.0.1. Its own
# nsswitch.conf keeps PyTorch from asking a name server, and its own process namespace ends whatever it has started.
# Where tracefs can be mounted, `costs` can count system calls.
PREPARE = """
ip link set lo up
ip -6 address flush dev lo
[ ! -e /etc/nsswitch.conf ] || mount --bind "$0" /etc/nsswitch.conf
mount -t tmpfs shm /dev/shm
[ -e /sys/kernel/tracing/events ] || mount -t tracefs tracefs /sys/kernel/tracing 2>/dev/null || true
exec timeout -k 2 600 "$@"
"""


class JobError(Exception):
    pass


@dataclass(frozen=True)
class Job:
    workload: str
    system: str
    ranks: int = 2

    def __str__(self) -> str:
        return f"{self.workload} on {self.system}" + (f", {self.ranks} ranks" if self.workload == "allreduce" else "")


@dataclass(frozen=True)
class Runner:
    bench: Path
    scratch: Path
    sizes: list[int]
    ranks: list[int]
    batch_seconds: float
    batches: int
    compiler: str
    wrapper: str

    def built(self, name: str, *flags: str) -> str:
        program = self.scratch / name
        if not program.exists():
            command = [*shlex.split(os.environ.get("CC", "cc")), "-O2", "-D_GNU_SOURCE", str(HERE / f"{name}.c")]
            execute([*command, "-o", str(program), *flags])
        return str(program)

    def coterie(self, job: Job) -> list[str]:
        command = [str(self.bench), "--json", "--no-progress", f"--only={job.workload}"]
        command += [f"--batch-seconds={self.batch_seconds}", f"--batches={self.batches}"]
        command += [f"--ranks={ranks}" for ranks in (self.ranks if job.workload == "costs" else [job.ranks])]
        if job.system in BOTH:
            command.append(f"--transport={job.system.removeprefix('coterie-')}")
        return command + [f"--bytes={size}" for size in self.sizes if job.workload != "call_under_load"]

    def openmpi(self, job: Job) -> list[str]:
        mpi = HOME / "mpi"
        linking = [f"-L{mpi}/lib", f"-Wl,-rpath,{mpi}/lib", "-Wl,--allow-shlib-undefined", "-lmpi"]
        # Coterie's processes are not bound to cores either.
        options = f"""--allow-run-as-root --oversubscribe -n {job.ranks} --bind-to none --prtemca prte_if_include lo
            --mca btl_tcp_if_include lo --mca mpi_yield_when_idle {int(job.ranks > CORES)}"""
        if job.system != "openmpi-default":
            options += f" --mca pml ob1 --mca btl self,{'sm' if job.system == 'openmpi-shm' else 'tcp'}"
        program = self.built("openmpi", f"-I{mpi}/include", *linking)
        return [str(PEERS[job.system][0]), *options.split(), program, job.workload]

    def command(self, job: Job) -> list[str]:
        if job.workload == "compile_time":
            build = self.bench.parent.parent
            return [sys.executable, str(HERE / "compile_time.py"), job.system, str(build), self.compiler]
        if job.system.startswith("coterie"):
            return self.coterie(job)
        if job.system.startswith("openmpi"):
            return self.openmpi(job)
        if job.system == "raw-tcp":
            return [self.built("raw_tcp"), job.workload]
        python, script = PEERS[job.system]
        return [str(python), str(HERE / script), job.workload, str(job.ranks)]

    def isolated(self, command: list[str]) -> list[str]:
        names = self.scratch / "nsswitch.conf"
        names.write_text("hosts: files\n")
        user = [] if os.geteuid() == 0 else ["--map-root-user"]
        namespaces = ["unshare", *user, "--net", "--pid", "--mount-proc", "--kill-child"]
        return [*namespaces, "sh", "-ec", PREPARE, str(names), *command]

    def run(self, job: Job) -> list[Row]:
        environment = {
            "BENCH_BYTES": " ".join(map(str, self.sizes)),
            "BENCH_BATCH_SECONDS": str(self.batch_seconds),
            "BENCH_BATCHES": str(self.batches),
            "GLOO_SOCKET_IFNAME": "lo",
            "TP_SOCKET_IFNAME": "lo",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": "29500",
            "OMP_NUM_THREADS": "1",
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONNOUSERSITE": "1",
        }
        output = execute([*shlex.split(self.wrapper), *self.isolated(self.command(job))], environment)
        rows = [{"peer": job.system} | summarise(json.loads(line)) for line in output.splitlines() if line[:1] == "{"]
        if not rows:
            raise JobError("it printed no row")
        return rows


def execute(command: list[str], environment: dict[str, str] | None = None) -> str:
    # Debian keeps some of the tools for namespaces outside an ordinary user's path.
    full = os.environ | {"PATH": os.environ.get("PATH", os.defpath) + ":/usr/sbin:/sbin"} | (environment or {})
    try:
        done = subprocess.run(command, env=full, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    except OSError as error:
        raise JobError(f"cannot run {command[0]}: {error.strerror}") from error
    if done.returncode != 0:
        raise JobError(f"exit status {done.returncode}\n{done.stderr[-2000:].rstrip()}")
    return done.stdout
