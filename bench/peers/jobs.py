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
COLLECTIVES = ["allreduce", "beside_mpi_coroutine", "beside_mpi_blocking", "beside_gloo"]
EVERY_MPI = ["openmpi-shm", "openmpi-ucx", "mpich-shm", "openmpi-tcp", "mpich-tcp"]
# Who runs each workload, in an order that keeps those who are compared close in time.
WORKLOADS = {
    "beside_mpi_coroutine": EVERY_MPI,
    "beside_mpi_blocking": EVERY_MPI,
    "beside_gloo": ["gloo-shm", "gloo-tcp"],  # Gloo has only TCP: these are Coterie's transports
    "op_roundtrip": [*BOTH, "coterie-python", "torch-rpc", "tensorflow"],
    "op_throughput": [*BOTH, "coterie-python", "torch-rpc", "tensorflow"],
    "pingpong": ["torch-rpc", "coterie-shm", *MPI_SHM, "raw-tcp", "coterie-tcp", "openmpi-tcp", "gloo"],
    "pingpong_own_memory": BOTH,
    "pingpong_rewrite": ["coterie-shm", *MPI_SHM, "raw-tcp", "coterie-tcp", "openmpi-tcp"],
    "handover": ["coterie-shm"],
    "allreduce": ["coterie-shm", *MPI_SHM, "gloo", "coterie-tcp", "openmpi-tcp"],
    "calls": ["coterie-tcp", "coterie-shm", "ray", "coterie-pool", "process-pool"],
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
    "openmpi-ucx": (HOME / "mpi/bin/mpirun", ""),
    "mpich-shm": (HOME / "mpich/bin/mpiexec", ""),
    "mpich-tcp": (HOME / "mpich/bin/mpiexec", ""),
    "raw-tcp": (HERE / "raw_tcp.c", ""),
    "gloo": (HOME / "torch/bin/python", "torch_gloo.py"),
    "gloo-shm": (HOME / "torch/bin/python", "beside_gloo.py"),
    "gloo-tcp": (HOME / "torch/bin/python", "beside_gloo.py"),
    "coterie-python": (HOME / "torch/bin/python", "coterie_python.py"),
    "coterie-pool": (HOME / "torch/bin/python", "call_pools.py"),
    "process-pool": (HOME / "torch/bin/python", "call_pools.py"),
    "ray": (HOME / "ray/bin/python", "call_pools.py"),
    "torch-rpc": (HOME / "torch/bin/python", "torch_rpc.py"),
    "numpy": (HOME / "torch/bin/python", "numpy_kernels.py"),
    "tensorflow": (HOME / "tf/bin/python", "tf_eager.py"),
    "asio": (HERE / "compile_time.py", ""),
}

OPEN_MPI_PATHS = {
    "default": "",
    "shm": "--mca pml ob1 --mca btl self,sm",
    "tcp": "--mca pml ob1 --mca btl self,tcp",
    "ucx": "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_TLS=sm,self",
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
        return f"{self.workload} on {self.system}" + (f", {self.ranks} ranks" if self.workload in COLLECTIVES else "")


@dataclass(frozen=True)
class Runner:
    bench: Path
    scratch: Path
    sizes: list[int]
    own_sizes: list[int]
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

    def launcher(self, job: Job) -> list[str]:
        """Coterie's processes are not bound to cores, so an MPI's are not either."""
        library, path = job.system.split("-")
        if library == "mpich":
            options = f"-n {job.ranks} -bind-to none -launcher fork -hosts 127.0.0.1"
            if path == "tcp":
                options += (
                    " -genv MPIR_CVAR_NOLOCAL 1 -genv UCX_TLS tcp,self -genv UCX_NET_DEVICES lo -genv FI_PROVIDER tcp"
                )
        else:
            options = f"""--allow-run-as-root --oversubscribe -n {job.ranks} --bind-to none --prtemca prte_if_include lo
                --mca btl_tcp_if_include lo --mca mpi_yield_when_idle {int(job.ranks > CORES)} """
            options += OPEN_MPI_PATHS[path]
        return [str(PEERS[job.system][0]), *options.split()]

    def openmpi(self, job: Job) -> list[str]:
        return [*self.launcher(job), self.built("openmpi", *mpi_flags(HOME / "mpi")), job.workload]

    def beside_mpi(self, job: Job) -> list[str]:
        mpi = PEERS[job.system][0].parent.parent
        program = self.scratch / f"beside_{mpi.name}"
        if not program.exists():
            # It is compiled and linked as the build's own `stencil` is, and for this MPI.
            ninja = ["ninja", "-C", str(self.bench.parent.parent)]
            steps = execute([*ninja, "-t", "commands", "docs/examples/stencil"]).splitlines()
            compiling, linking = (shlex.split(step) for step in steps if " docs/examples/stencil.p/" in step)
            libraries = linking[linking.index("-o") + 3 :]
            command = [*compiling[: compiling.index("-MD")], str(HERE / "beside_mpi.cpp"), "-o", str(program)]
            execute(["env", "-C", ninja[-1], *command, *libraries, *mpi_flags(mpi)])
        transport = "tcp" if job.system.endswith("-tcp") else "shm"
        settings = ["env", f"COTERIE_TRANSPORT={transport}", "COTERIE_MEET_AT=127.0.0.1:29500"]
        method = [job.workload.removeprefix("beside_mpi_"), str(self.batch_seconds / 10), str(self.batches)]
        return [*self.launcher(job), *settings, str(program), *method, *map(str, self.own_sizes)]

    def command(self, job: Job) -> list[str]:
        if job.workload == "compile_time":
            build = self.bench.parent.parent
            return [sys.executable, str(HERE / "compile_time.py"), job.system, str(build), self.compiler]
        if job.workload.startswith("beside_mpi"):
            return self.beside_mpi(job)
        if job.system.startswith("coterie") and job.system not in PEERS:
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
        beside_gloo = job.workload == "beside_gloo"
        environment = {
            "BENCH_BYTES": " ".join(map(str, self.own_sizes if beside_gloo else self.sizes)),
            "BENCH_BATCH_SECONDS": str(self.batch_seconds / (5 if beside_gloo else 1)),
            "BENCH_BATCHES": str(self.batches),
            "BENCH_SYSTEM": job.system,
            "GLOO_SOCKET_IFNAME": "lo",
            "TP_SOCKET_IFNAME": "lo",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": "29500",
            "OMP_NUM_THREADS": "1",
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONNOUSERSITE": "1",
            "PYTHONPATH": str(self.bench.parent.parent / "src/python/site-packages"),
        }
        if beside_gloo:
            environment["COTERIE_TRANSPORT"] = job.system.removeprefix("gloo-")
        output = execute([*shlex.split(self.wrapper), *self.isolated(self.command(job))], environment)
        rows = [{"peer": job.system} | summarise(json.loads(line)) for line in output.splitlines() if line[:1] == "{"]
        if not rows:
            raise JobError("it printed no row")
        return rows


def mpi_flags(mpi: Path) -> list[str]:
    return [f"-idirafter{mpi}/include", f"{mpi}/lib/libmpi.so", f"-Wl,-rpath,{mpi}/lib", "-Wl,--allow-shlib-undefined"]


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
