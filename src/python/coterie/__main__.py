"""The `coterie` command, which is the C++ program that the package carries. A worker that runs Python stays here."""

import os
import signal
import sys
from pathlib import Path

from ._workers import worker_main


def main() -> None:
    if sys.argv[1:2] == ["worker"] and "--allow-pickle" in sys.argv:
        sys.exit(worker_main())
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "bin/coterie", ["coterie", *sys.argv[1:]])


if __name__ == "__main__":
    main()
