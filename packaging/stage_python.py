"""usage: stage_python.py FOLDER EXTENSION PROGRAM

Lays the Python package out in FOLDER as pip would, by links, so that it can be used from a build directory.
"""

import os
import shutil
import sys
import tomllib
from pathlib import Path

root = Path(__file__).resolve().parent.parent
folder, extension, program = (Path(argument).resolve() for argument in sys.argv[1:])
shutil.rmtree(folder, ignore_errors=True)

package = folder / "coterie"
shutil.copytree(
    root / "src/python/coterie", package, ignore=shutil.ignore_patterns("__pycache__"), copy_function=os.symlink
)
(package / extension.name).symlink_to(extension)
(package / "bin").mkdir()
(package / "bin/coterie").symlink_to(program)

metadata = folder / "coterie-0.dist-info"
metadata.mkdir()
(metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: coterie\nVersion: 0\n")
with (metadata / "entry_points.txt").open("w") as file:
    for group, entries in tomllib.loads((root / "pyproject.toml").read_text())["project"]["entry-points"].items():
        print(f"[{group}]", *(f"{name} = {target}" for name, target in entries.items()), sep="\n", file=file)
