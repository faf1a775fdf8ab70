"""Runs PyTorch's own tests of torch.distributed on Coterie, from the PyTorch that is installed."""

import argparse
import faulthandler
import multiprocessing
import os
import re
import sys
import tempfile
import unittest

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("pattern", nargs="?", default="", help="run only the tests whose names match")
parser.add_argument("--backend", default="coterie", help="`gloo` shows what Gloo passes")
parser.add_argument("--ranks", type=int, default=3)
arguments = parser.parse_args()

# The tests that are left out, and why.
ABOUT_GLOO = {}

scratch = tempfile.TemporaryDirectory()
os.mkdir(f"{scratch.name}/barrier")
# The module decides what to skip as it is imported, so it is imported as for Gloo: all that runs on Gloo then runs here.
os.environ.update(BACKEND="gloo", WORLD_SIZE=str(arguments.ranks), TEMP_DIR=scratch.name, GLOO_SOCKET_IFNAME="lo")
os.environ.update(INIT_METHOD=f"file://{scratch.name}/store", OMP_NUM_THREADS="1")

import torch._dynamo  # noqa: E402, F401 (each rank would import it)
from torch.testing._internal.common_distributed import DistTestCases  # noqa: E402
from torch.testing._internal.distributed import distributed_test  # noqa: E402

distributed_test.BACKEND = os.environ["BACKEND"] = arguments.backend
for feature in ("ddp", "subgroup", "plugin"):
    DistTestCases.backend_feature[feature].add(arguments.backend)


class Test(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)  # which saves importing PyTorch again


faulthandler.enable()
left_out = ABOUT_GLOO if arguments.backend != "gloo" else {}
names = [name for name in unittest.TestLoader().getTestCaseNames(Test) if re.search(arguments.pattern, name)]
result = unittest.TextTestRunner(verbosity=2).run(unittest.TestSuite(Test(name) for name in names if name not in left_out))
sys.exit(not result.wasSuccessful() or result.testsRun == len(result.skipped))
