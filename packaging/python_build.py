"""The build back end: meson-python, with a newer compiler where the default one is too old."""

import os
import shutil
import subprocess

from mesonpy import *  # type: ignore[import-not-found]  # noqa: F403


def _is_new_enough(compiler: str) -> bool:
    if not shutil.which(compiler):
        return False
    test = "#if __clang_major__ < 17 && __GNUC__ < 13\n#error\n#endif\n"
    return subprocess.run([compiler, "-E", "-"], input=test, capture_output=True, text=True).returncode == 0


if "CXX" not in os.environ:
    _versioned = [f"{name}-{version}" for version in range(30, 12, -1) for name in ("clang++", "g++")]
    # If there is none, meson.build says what to install.
    if _compiler := next(filter(_is_new_enough, ["c++", "clang++", *_versioned]), None):
        os.environ["CXX"] = f"ccache {_compiler}" if shutil.which("ccache") else _compiler
