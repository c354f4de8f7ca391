"""Checks of single arguments. Only what the host knows is checked: nothing here syncs.

Each returns its argument in the form that `Tensors` describes: a view, or for a small tensor in an odd layout a copy.
"""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from mixed_mla.problem import MODEL_WIDTHS, Widths
from mixed_mla.runtime.launch_cache import dense_copy

MAX_HEADS = 256
MAX_SEQUENCES = 2**20
MAX_ROWS = 2**31 - 2**16 - 1  # of cache slots, and of queries x heads: a tile past the last still fits in an int32
HALF_DTYPES = (torch.bfloat16, torch.float16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32, torch.float64)


def bad_argument(name: str, wanted: str, got: object) -> Exception:
    """The error for an argument that should have been the tensor that `wanted` describes."""
    if not isinstance(got, Tensor):
        return TypeError(f"{name} must be {wanted}, got {'None' if got is None else type(got).__name__}")
    if not is_plain_tensor(got):
        return TypeError(f"{name} must be {wanted}, got a {type(got).__name__} with no strided storage of its own")
    layout = "" if got.is_contiguous() else f" with strides {got.stride()}"
    return ValueError(f"{name} must be {wanted}, got {got.dtype} {tuple(got.shape)}{layout} on {got.device}")


def is_wrapper(value: object) -> bool:
    """Whether this is a tensor that stands for another, so that its own address means nothing."""
    return isinstance(value, Tensor) and type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_plain_tensor(value: Any, dtypes: tuple[torch.dtype, ...] = (), device: torch.device | None = None) -> bool:
    return (
        isinstance(value, Tensor)
        and not is_wrapper(value)
        and value.layout is torch.strided
        and (not dtypes or value.dtype in dtypes)
        and (device is None or value.device == device)
    )


def with_plain_strides(tensor: Tensor) -> Tensor:
    """An axis of one element may have any stride. This gives it the dense one, which passes every alignment check."""
    size, strides = tensor.shape, list(tensor.stride())
    for axis in reversed(range(len(size) - 1)):
        if size[axis] == 1:
            strides[axis] = size[axis + 1] * strides[axis + 1]
    return tensor.as_strided(size, strides)


def has_aligned_rows(tensor: Tensor) -> bool:
    *outer, inner = tensor.stride()
    return inner == 1 and math.gcd(tensor.data_ptr(), math.gcd(*outer) * tensor.itemsize) % 16 == 0


def aligned_rows(tensor: Tensor) -> Tensor:
    """Kernels read rows 16 bytes at a time."""
    tensor = with_plain_strides(tensor)
    return tensor if has_aligned_rows(tensor) else dense_copy(tensor, tensor.dtype)


def widths_with(columns: int) -> Widths | None:
    return next((widths for widths in MODEL_WIDTHS if widths.columns == columns), None)


def describe_widths() -> str:
    return "latent + rope columns of " + " or ".join(f"{latent} + {rope}" for latent, rope in MODEL_WIDTHS)


def checked_queries(q: Any, q_rope: Any) -> tuple[Tensor, Tensor | None, Widths]:
    if not (is_plain_tensor(q, (*HALF_DTYPES, torch.float8_e4m3fn)) and q.ndim in (3, 4) and (q.is_cuda or q.is_cpu)):
        shapes = "(total_q, heads, columns) or (batch, q_len, heads, columns)"
        raise bad_argument("q", f"a bfloat16, float16 or float8_e4m3fn tensor {shapes} on a GPU or CPU", q)
    *rows, columns = q.shape
    if q_rope is None:
        widths = widths_with(columns)
    elif is_plain_tensor(q_rope, (q.dtype,), q.device) and q_rope.shape[:-1] == q.shape[:-1]:
        widths = Widths(columns, q_rope.shape[-1])
    else:
        raise bad_argument("q[1]", f"a {q.dtype} tensor {(*rows, 'rope')} on {q.device}, like q[0]", q_rope)
    if widths is None or widths not in MODEL_WIDTHS:
        raise ValueError(f"q must have {describe_widths()}, got {' + '.join(map(str, widths or [columns]))}")
    if not 1 <= rows[-1] <= MAX_HEADS or math.prod(rows) > MAX_ROWS:
        raise bad_argument("q", f"of 1 to {MAX_HEADS} heads, with queries x heads at most {MAX_ROWS}", q)
    return aligned_rows(q), aligned_rows(q_rope) if q_rope is not None and widths.rope else None, widths


def checked_index(
    index: Any, name: str, size: tuple[int | str, ...], device: torch.device, most: int = MAX_ROWS
) -> Tensor:
    """A string in `size` names an axis of any length."""
    if not (
        is_plain_tensor(index, (torch.int32, torch.int64), device)
        and index.ndim == len(size)
        and all(isinstance(wanted, str) or wanted == got for wanted, got in zip(size, index.shape, strict=True))
    ):
        raise bad_argument(name, f"an int32 or int64 tensor {size} on {device}".replace("'", ""), index)
    if index.shape[-1] > most:
        raise bad_argument(name, f"of at most {most} entries a row", index)
    return index if index.stride(-1) == 1 else dense_copy(index, index.dtype)


def checked_batch(indptr: Any, name: str, device: torch.device) -> int:
    """The number of sequences that a vector of offsets describes."""
    entries = len(checked_index(indptr, name, ("batch + 1",), device, MAX_SEQUENCES + 1))
    if entries == 0:
        raise bad_argument(name, "(batch + 1,)", indptr)
    return entries - 1


def checked_number(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number or a tensor of one float, got {type(value).__name__}")
    if not math.fabs(value) < 1e38:
        raise ValueError(f"{name} must be finite and under 1e38 in magnitude, got {value}")
    return float(value)


def checked_scalar(scale: Any, name: str, device: torch.device) -> Tensor:
    if not (is_plain_tensor(scale, FLOAT_DTYPES, device) and scale.numel() == 1):
        raise bad_argument(name, f"a number, or a tensor of one float on {device}", scale)
    return scale if scale.dtype is torch.float32 else dense_copy(scale, torch.float32)
