"""MLA decode for bf16, FP8 and MXFP4 caches."""

from mixed_mla.api.cache import allocate_cache, append
from mixed_mla.api.decode import decode, decode_paged, decode_sparse, use_tables
from mixed_mla.api.quantize import dequantize, quantize_fp8, quantize_fp8_ds_mla, quantize_mxfp4
from mixed_mla.api.states import merge_states
from mixed_mla.api.warmup import warmup
from mixed_mla.rows import AiterPersistentRow, AiterSplitRow, CDNA4Row, HopperRow, Row, TorchRow, TritonRow

__version__ = "0.2.0"

__all__ = [
    "AiterPersistentRow",
    "AiterSplitRow",
    "CDNA4Row",
    "HopperRow",
    "Row",
    "TorchRow",
    "TritonRow",
    "allocate_cache",
    "append",
    "decode",
    "decode_paged",
    "decode_sparse",
    "dequantize",
    "merge_states",
    "quantize_fp8",
    "quantize_fp8_ds_mla",
    "quantize_mxfp4",
    "use_tables",
    "warmup",
]
