"""The memory of PyTorch's tensors. It is taken by address, since DLPack costs more than a small collective does."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from .. import _native
from .._arrays import DTYPE_NAMES, Array

_NUMBERS = {getattr(torch, name): number for number, name in enumerate(DTYPE_NAMES)}
_NUMBERS |= {dtype.to_complex(): _NUMBERS[dtype] for dtype in (torch.float16, torch.float32, torch.float64)}
_BYTES = _NUMBERS[torch.uint8]

_Op: Any = dist.ReduceOp.RedOpType  # whose stub lacks its members
_Reduce = _native.Reduce
_BITWISE = {_Op.BAND: _Reduce.bit_and, _Op.BOR: _Reduce.bit_or, _Op.BXOR: _Reduce.bit_xor}
_LINEAR = {_Op.SUM: _Reduce.sum, _Op.AVG: _Reduce.mean, _Op.PREMUL_SUM: _Reduce.sum}
_OF_NUMBERS = _LINEAR | _BITWISE | {_Op.PRODUCT: _Reduce.product, _Op.MIN: _Reduce.min, _Op.MAX: _Reduce.max}
_OF_BOOLEANS = _BITWISE | dict.fromkeys([_Op.SUM, _Op.MAX], _Reduce.bit_or)
_OF_BOOLEANS |= dict.fromkeys([_Op.PRODUCT, _Op.MIN], _Reduce.bit_and)
_REDUCTIONS = {dtype: _LINEAR if dtype.is_complex else _OF_NUMBERS for dtype in _NUMBERS} | {torch.bool: _OF_BOOLEANS}

# What remains to be done once the operations of a call have ended.
Afterwards = list[Callable[[], object]]


def reduction(op: Any, tensor: Tensor) -> tuple[_native.Reduce, Tensor]:  # noqa: ANN401
    """The library's reduction, and this rank's term of it."""
    kind = op.op
    found = _REDUCTIONS.get(tensor.dtype, {}).get(kind)
    if found is None:
        raise ValueError(f"the coterie back end has no reduction {kind.name} of {tensor.dtype}")
    return found, tensor.detach() * op.factor if kind == _Op.PREMUL_SUM else tensor


def only(tensors: Sequence[Any]) -> Any:  # noqa: ANN401
    if len(tensors) != 1:
        raise ValueError(f"the coterie back end takes one tensor for each rank, not {len(tensors)}")
    return tensors[0]


def _is_dense(tensor: Tensor) -> bool:
    if not tensor.is_cpu:
        raise ValueError(
            f"the coterie back end takes CPU tensors, and this one is on {tensor.device}: "
            'move it, or use init_process_group("cpu:coterie,cuda:nccl")'
        )
    if tensor.layout is not torch.strided:
        raise ValueError(f"the coterie back end takes a {tensor.layout} tensor in no call but all_reduce")
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def _view(dense: Tensor, as_bytes: bool = False) -> _native.View:
    """A dtype that the library lacks, such as float8, travels as bytes."""
    address, size = dense.data_ptr(), dense.nbytes
    if address == 0 and size != 0:
        raise ValueError(f"this {type(dense).__name__} has no memory of its own")
    return _native.view_at(address, size, _BYTES if as_bytes else _NUMBERS.get(dense.dtype, _BYTES), dense)


def _packed(tensor: Tensor) -> Tensor:
    return tensor.detach().resolve_conj().resolve_neg().contiguous()


def readable(tensor: Tensor, as_bytes: bool = False) -> _native.View:
    return _view(tensor if _is_dense(tensor) else _packed(tensor), as_bytes)


def writable(tensor: Tensor, afterwards: Afterwards, as_bytes: bool = False) -> _native.View:
    if _is_dense(tensor):
        return _view(tensor, as_bytes)
    packed = _packed(tensor)
    afterwards.append(lambda: assign(tensor, packed))
    return _view(packed, as_bytes)


def apart(tensor: Tensor, output: Tensor, allowed_offset: int | None = None) -> Tensor:
    """`tensor`, or a copy if it overlaps `output` and does not begin `allowed_offset` bytes after it."""
    offset = tensor.data_ptr() - output.data_ptr()
    return tensor.detach().clone() if -tensor.nbytes < offset < output.nbytes and offset != allowed_offset else tensor


def assign(tensor: Tensor, value: Tensor) -> None:
    """As a collective's own writes do, it passes autograd by, and may run on any thread."""
    with torch.inference_mode():
        tensor.data.copy_(value.view(tensor.shape))


def count(tensor: Tensor, elements: int) -> int:
    """How many of the library's elements that many of the tensor's are."""
    return elements * (tensor.element_size() if tensor.dtype not in _NUMBERS else 2 if tensor.is_complex() else 1)


def counts(tensors: Sequence[Tensor]) -> list[int]:
    return [count(tensor, tensor.numel()) for tensor in tensors]


def _check_list(tensors: Sequence[Tensor], ranks: int) -> None:
    if len(tensors) != ranks:
        raise ValueError(f"the list has {len(tensors)} tensors, and the group has {ranks} ranks")
    for tensor in tensors:
        _is_dense(tensor)
        if tensor.dtype != tensors[0].dtype:
            raise ValueError(f"the list holds both {tensors[0].dtype} and {tensor.dtype}")


def joined(tensors: Sequence[Tensor], ranks: int) -> Tensor:
    _check_list(tensors, ranks)
    whole = torch.empty(0, dtype=tensors[0].dtype, device="cpu")  # which keeps autocast from changing the dtype
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors], out=whole)


def room_for(tensors: Sequence[Tensor], ranks: int, afterwards: Afterwards) -> _native.View:
    """One buffer that is dealt out to `tensors` afterwards."""
    _check_list(tensors, ranks)
    sizes = [tensor.numel() for tensor in tensors]
    whole = torch.empty(sum(sizes), dtype=tensors[0].dtype, device="cpu")
    afterwards.append(lambda: list(map(assign, tensors, whole.split(sizes))))
    return _view(whole)


def assign_bytes(tensor: Tensor, data: Array) -> None:
    """To its first bytes."""
    with torch.inference_mode():
        packed = _packed(tensor)
        packed.view(-1).view(torch.uint8)[: data.nbytes] = from_bytes(data, torch.uint8)
        assign(tensor, packed)


def from_bytes(array: Array, dtype: torch.dtype) -> Tensor:
    if array.size == 0:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.from_numpy(array.reshape(-1).view(np.uint8)).view(dtype)
