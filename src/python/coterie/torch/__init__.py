"""Coterie as a back end of `torch.distributed`, and data-parallel training that survives a lost rank.

`init_process_group("coterie")` needs no import: PyTorch finds the back end by its entry point.
"""

from ._elastic import train_elastically
from ._registration import register
from ._work import BackendError

__all__ = ["BackendError", "register", "train_elastically"]
