"""How a Meson build directory compiles each source file, whether or not it is a unity build."""

import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

ROOT = Path(__file__).resolve().parent.parent
Item = TypeVar("Item")


@dataclass(frozen=True)
class Command:
    """The flags name no input or output, and their paths are relative to the build directory."""

    target: str
    compiler: str
    flags: tuple[str, ...]


def parse(line: str) -> Command:
    words = iter(word for word in shlex.split(line) if Path(word).name != "ccache")
    compiler, target, flags = next(words), "", []
    for word in words:
        if word == "-o":
            target = os.path.dirname(next(words))
        elif word in ("-c", "-MQ", "-MF"):
            next(words)
        elif word in ("-isystem", "-I", "-D"):
            flags.append(word + next(words))
        elif word != "-MD" and not word.startswith(("-fcolor", "-fdiagnostics-color")):
            flags.append(word)
    return Command(target, compiler, tuple(flags))


def prepare(build: Path) -> None:
    """Brings the list of commands up to date, and makes the headers that the schema compiler writes."""
    if not succeeds(["ninja", "build.ninja", "schemas/control.capnp.h"], build):
        sys.exit(1)


def commands(build: Path, files: Iterable[Path]) -> dict[Path, Command]:
    """A file that the build leaves out borrows the flags of its nearest neighbour, as a target of its own."""
    prepare(build)
    known: dict[Path, Command] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        file = build / entry["file"]
        is_unit = re.search(r"-unity\d+\.cpp$", file.name)
        for member in re.findall(r"#include\s*<(.*)>", file.read_text()) if is_unit else [file]:
            known.setdefault((file.parent / member).resolve(), parse(entry["command"]))

    def borrowed(file: Path) -> Command:
        nearest = known[max(known, key=lambda other: len(os.path.commonpath([file, other])))]
        return Command(str(file), nearest.compiler, nearest.flags)

    return {file: known.get(file) or borrowed(file) for file in files}


def succeeds(command: list[str], directory: Path) -> bool:
    """Prints the command's output only if it fails."""
    result = subprocess.run(command, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode != 0:
        print(re.sub(r"(?m)^.*warnings? generated\.\n", "", result.stdout), end="", flush=True)
    return result.returncode == 0


def all_in_parallel(check: Callable[[Item], bool], items: Iterable[Item]) -> bool:
    """Runs every check, also after one has failed, on as many cores as there are or as JOBS says."""
    with ThreadPoolExecutor(int(os.environ.get("JOBS", len(os.sched_getaffinity(0))))) as pool:
        return all(list(pool.map(check, items)))
