"""Runs PyTorch's own tests of torch.distributed on Coterie, from the PyTorch that is installed."""

import argparse
import faulthandler
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import unittest
import unittest.mock

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("pattern", nargs="?", default="", help="run only the tests whose names match")
parser.add_argument("--backend", default="coterie", help="`gloo` shows what Gloo passes")
parser.add_argument("--ranks", type=int, help="by default 4 and then 8, since some tests need either")
arguments = parser.parse_args()
if not arguments.ranks:
    sys.exit(max(subprocess.call([sys.executable, *sys.argv, f"--ranks={ranks}"]) != 0 for ranks in (4, 8)))

LEFT_OUT = {
    "test_ddp_logging_data_cpu": "it wants the back end's name in DDP's log, which calls all new ones 'custom'",
}

scratch = tempfile.TemporaryDirectory()
os.mkdir(f"{scratch.name}/barrier")
# The module decides what to skip as it is imported, so it is imported as for Gloo: what runs on Gloo then runs here.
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

    def _test_accumulate_gradients_no_sync(self, *args, **kwargs):
        with unittest.mock.patch.object(distributed_test, "BACKEND", "gloo"):  # or it makes no model for the CPU
            super()._test_accumulate_gradients_no_sync(*args, **kwargs)


faulthandler.enable()
left_out = LEFT_OUT if arguments.backend != "gloo" else {}
names = [name for name in unittest.TestLoader().getTestCaseNames(Test) if re.search(arguments.pattern, name)]
result = unittest.TextTestRunner(verbosity=2).run(
    unittest.TestSuite(Test(name) for name in names if name not in left_out)
)
sys.exit(not result.wasSuccessful() or result.testsRun == len(result.skipped))
