"""Checks a worker's Load and Save against NumPy, both ways. Takes the path of `coterie`."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]
SHAPES = [(2, 3, 4), (), (5,), (1, 0, 2), (37, 41)]


def sample(dtype: str, shape: tuple[int, ...]) -> Array:
    values = np.random.default_rng(0).uniform(0, 100, shape)
    return np.asarray(values > 50 if dtype == "?" else values).astype(dtype)


def expect(path: Path, wanted: Array) -> None:
    found = np.load(path)
    if found.dtype != wanted.dtype or not np.array_equal(found, wanted):
        sys.exit(f"{path.name} holds {found!r}, not {wanted!r}")


def check(program: str, address: str, folder: Path) -> None:
    def run(*words: str) -> None:
        command = [program, "run", "--cluster", f"worker={address}", "--on", "/task:0", *words]
        subprocess.run(command, cwd=folder, check=True)

    # Each dtype meets another shape, byte order, layout and version of the format.
    cases = [(dtype, SHAPES[i % len(SHAPES)]) for i, dtype in enumerate(DTYPES)] + [("f4", shape) for shape in SHAPES]
    for i, (dtype, shape) in enumerate(cases):
        array = sample(dtype, shape)
        stored = array.astype(array.dtype.newbyteorder(">" if i % 4 >= 2 else "<"), order="F" if i % 2 else "C")
        with (folder / "numpy.npy").open("wb") as file:
            np.lib.format.write_array(file, stored, version=(i % 3 + 1, 0))  # type: ignore[no-untyped-call, unused-ignore]
        run("Load", "--attr", "path=numpy.npy", "-o", "loaded.npy")
        expect(folder / "loaded.npy", array)
        run("Save", "numpy.npy", "--attr", "path=saved.npy")
        expect(folder / "saved.npy", array)


def main(program: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [program, "worker", "--data-dir", folder, "--log-level", "warning"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
            try:
                assert worker.stdout is not None
                check(program, worker.stdout.readline().split()[-1], Path(folder))
            finally:
                worker.terminate()
        sys.exit(worker.returncode)


if __name__ == "__main__":
    main(str(Path(sys.argv[1]).resolve()))
