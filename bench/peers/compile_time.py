"""The time to compile a file that runs one remote op, or one that only spawns a coroutine with Asio.

usage: compile_time.py coterie|asio BUILD_DIR [COMPILER]
The compiler and its include paths are those with which coterie-bench was built, without any cache.
"""

import json
import os
import resource
import shlex
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import method

SOURCES = {
    "asio": """
#include <utility>

#include <asio.hpp>

asio::awaitable<void> run() { co_await asio::post(asio::use_awaitable); }

int main() {
  asio::io_context loop;
  asio::co_spawn(loop, run(), asio::detached);
  loop.run();
}
""",
    "coterie": """
#include <coterie/coterie.hpp>

namespace co = coterie;

co::Async<float> run(const char* cluster) {
  co::Context ctx = co_await co::Context::connect(co::ClusterSpec::parse(cluster));
  const co::Tensor one = co::Tensor::scalar(1.F);
  const co::Tensor sum = co_await ctx.device("/job:worker/task:0").run("Add", one, one).fetch();
  co_await ctx.close();
  co_return sum.item<float>();
}

int main(int, char** argv) { return co::sync_wait(run(argv[1])) == 2 ? 0 : 1; }
""",
}


def compiler_and_flags(build: Path) -> tuple[list[str], list[str]]:
    if not (commands := build / "compile_commands.json").exists():
        sys.exit(f"there is no {commands}: compile_time needs a coterie-bench that is in its build directory")
    entries = json.loads(commands.read_text())
    words = next(shlex.split(entry["command"]) for entry in entries if "coterie-bench.p/" in entry["output"])
    compiler = takewhile(lambda word: not word.startswith("-"), words)
    flags = [
        word
        for before, word in zip(["", *words], words, strict=False)
        if word.startswith(("-I", "-isystem", "-D", "-std=", "-pthread")) or before == "-isystem"
    ]
    return [word for word in compiler if Path(word).name not in ("ccache", "sccache")], flags


def cpu_seconds(command: list[str], source: str, directory: Path) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(
        command, input=source, text=True, cwd=directory, env=os.environ | {"CCACHE_DISABLE": "1"}, check=True
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main(which: str, build: str, chosen_compiler: str = "") -> None:
    compiler, flags = compiler_and_flags(Path(build))
    compiler = shlex.split(chosen_compiler) or compiler
    for level in ("O0", "O2"):
        command = [*compiler, *flags, f"-{level}", "-x", "c++", "-c", "-", "-o", os.devnull]
        seconds = cpu_seconds(command, SOURCES[which], Path(build))
        method.emit(f"compile_time_{level}", [seconds], "s", None, 1, note=f"CPU time of {Path(compiler[0]).name}")


main(*sys.argv[1:])
