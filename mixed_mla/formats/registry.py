"""Every cache format, by name."""

import torch

from mixed_mla.formats.bf16 import BF16_FORMAT
from mixed_mla.formats.descriptor import CacheFormat
from mixed_mla.formats.fp8 import FP8_FORMAT, native_fp8_dtype
from mixed_mla.formats.fp8_ds_mla import DS_FORMAT
from mixed_mla.formats.mxfp4 import MXFP4_FORMAT

CACHE_FORMATS = {each.name: each for each in (BF16_FORMAT, FP8_FORMAT, DS_FORMAT, MXFP4_FORMAT)}
KV_FORMATS = tuple(CACHE_FORMATS)
COMPETITION_FORMATS = ("bf16", "fp8", "mxfp4")  # the caches in the runner's kv_data


def stored_dtype(cache_format: CacheFormat, dtype: torch.dtype | None, arch: str) -> torch.dtype:
    """What backends read a cache as, whose tensor has `dtype`. FP8 held as uint8 is the chip's own kind."""
    if cache_format.is_packed:
        return torch.uint8
    if cache_format is FP8_FORMAT and dtype in (None, torch.uint8):
        return native_fp8_dtype(arch)
    return dtype or cache_format.dtypes[0]
