"""Time `append` in a graph, and the quantisers beside a copy of as many bytes. It needs a GPU.

python -m benchmarks.cache_calls
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import mixed_mla
from mixed_mla.formats.registry import KV_FORMATS
from mixed_mla_cli.bench.timing import Method, Stopwatch
from mixed_mla_cli.options import BYTES_PER_TOKEN
from utils import clear_l2_cache_large

APPENDS_A_GRAPH, PAGES = 50, 4096


def time_append(stopwatch: Stopwatch, tokens: torch.Tensor, kv_format: str) -> float:
    kv, scale = mixed_mla.allocate_cache(PAGES, 64, kv_format, tokens.device)
    slots = torch.randperm(PAGES * 64, device=tokens.device)[: len(tokens)]
    call: Any = partial(mixed_mla.append, tokens[:, :512], tokens[:, 512:], kv, slots, kv_scale=scale)
    return stopwatch.median(Method(is_graph=True).step([call] * APPENDS_A_GRAPH, tokens.device)) / APPENDS_A_GRAPH


def conversions(tokens: torch.Tensor) -> list[tuple[str, str, int, Callable[[], object]]]:
    """Each one's name, format, passes over the bf16 tokens, and call."""
    fp8, mxfp4 = mixed_mla.quantize_fp8(tokens), mixed_mla.quantize_mxfp4(tokens)
    return [
        ("quantize_fp8, scale given", "fp8", 1, partial(mixed_mla.quantize_fp8, tokens, scale=fp8[1])),
        ("quantize_fp8", "fp8", 2, partial(mixed_mla.quantize_fp8, tokens)),
        ("quantize_fp8_ds_mla", "fp8_ds_mla", 1, partial(mixed_mla.quantize_fp8_ds_mla, tokens)),
        ("quantize_mxfp4", "mxfp4", 1, partial(mixed_mla.quantize_mxfp4, tokens)),
        ("dequantize", "fp8", 1, partial(mixed_mla.dequantize, *fp8)),
        ("dequantize", "fp8_ds_mla", 1, partial(mixed_mla.dequantize, mixed_mla.quantize_fp8_ds_mla(tokens))),
        ("dequantize", "mxfp4", 1, partial(mixed_mla.dequantize, *mxfp4)),
    ]


def main() -> None:
    tokens = torch.randn(2**20, 576, dtype=torch.bfloat16, device="cuda")
    stopwatch = Stopwatch(tokens.device, clear_l2_cache_large, 9)
    for kv_format in KV_FORMATS:
        print(f"append, 64 tokens, {kv_format}: {time_append(stopwatch, tokens[:64], kv_format):.1f} us")
    bytes_per_us = 2 * tokens.nbytes / stopwatch.median(partial(torch.empty_like(tokens).copy_, tokens))
    print(f"A copy moves {bytes_per_us / 1e6:.2f} TB/s.")
    for name, kv_format, passes, call in conversions(tokens):
        us, moved = stopwatch.median(call), passes * tokens.nbytes + len(tokens) * BYTES_PER_TOKEN[kv_format]
        print(f"{name}, 2 ** 20 tokens, {kv_format}: {us:.0f} us, {us * bytes_per_us / moved:.2f} times the copy's")


if __name__ == "__main__":
    main()
