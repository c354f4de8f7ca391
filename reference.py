"""Inputs, float64 answers and the check, in plain torch. The runner brings its own copy of this file."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from mixed_mla.api.quantize import dequantize, quantize_without_kernels
from mixed_mla.problem import KEY_WIDTH, ROPE_WIDTH, VALUE_WIDTH
from task import input_t, output_t
from utils import describe_mismatch, get_device, make_match_reference, relative_error

NUM_HEADS = 16
SM_SCALE = KEY_WIDTH**-0.5
ERROR_BOUND = 0.05  # relative L2; leaves room for rounding Q and the softmax weights to FP8
_CHUNK_TOKENS = 16384  # 72 MiB of float64 keys at a time


class Verdict(NamedTuple):
    passed: bool
    message: str
    kv_format: str | None = None  # the cache whose answer is nearest
    error: float = math.inf  # relative L2, against that answer


def generate_input(batchsize: int, qseqlen: int, kvseqlen: int, seed: int) -> input_t:
    """The runner's input, on the GPU if there is one."""
    return generate_ragged_input([qseqlen] * batchsize, [kvseqlen] * batchsize, seed=seed)


def generate_ragged_input(
    q_lens: Sequence[int],
    kv_lens: Sequence[int],
    *,
    heads: int = NUM_HEADS,
    seed: int = 0,
    device: torch.device | str | None = None,
) -> input_t:
    """Unit normal Q and cache, the cache in all three formats. `config` holds the longest lengths."""
    if len(q_lens) != len(kv_lens):
        raise ValueError(f"kv_lens: expected {len(q_lens)} lengths, as in q_lens, got {len(kv_lens)}")
    device = device or get_device()
    generator = torch.Generator(device).manual_seed(seed)
    q, kv = (
        torch.randn(shape, dtype=torch.bfloat16, device=device, generator=generator)
        for shape in ((sum(q_lens), heads, KEY_WIDTH), (sum(kv_lens), 1, KEY_WIDTH))
    )
    qo_indptr, kv_indptr = (
        torch.tensor([0, *itertools.accumulate(lens)], dtype=torch.int32, device=device) for lens in (q_lens, kv_lens)
    )
    config = {
        "batch_size": len(kv_lens),
        "num_heads": heads,
        "num_kv_heads": 1,
        "qk_head_dim": KEY_WIDTH,
        "kv_lora_rank": VALUE_WIDTH,
        "qk_rope_head_dim": ROPE_WIDTH,
        "v_head_dim": VALUE_WIDTH,
        "q_seq_len": max(q_lens, default=1),
        "kv_seq_len": max(kv_lens, default=0),
        "sm_scale": SM_SCALE,
    }
    quantized = {name: tuple(quantize_without_kernels(kv, name)) for name in ("fp8", "mxfp4")}
    return q, {"bf16": kv, **quantized}, qo_indptr, kv_indptr, config


def with_cache(data: input_t, kv_format: str | None) -> input_t:
    """The input with a cache in this format. The runner's has none in fp8_ds_mla, so that one is added on request."""
    q, kv_data, *rest = data
    if kv_format == "fp8_ds_mla" and kv_format not in kv_data:
        return q, {**kv_data, kv_format: quantize_without_kernels(kv_data["bf16"], kv_format)[0]}, *rest  # type: ignore[return-value]
    return data


def _stored_keys(data: input_t, kv_format: str, begin: int, end: int) -> torch.Tensor:
    """Rows begin..end of one cache, as float64 (tokens, 576)."""
    cache = data[1][kv_format]
    if isinstance(cache, torch.Tensor):
        return dequantize(cache[begin:end], dtype=torch.float64)[:, 0]
    values, scale = cache
    return dequantize(values[begin:end], scale[begin:end] if kv_format == "mxfp4" else scale, dtype=torch.float64)[:, 0]


def exact_attention(data: input_t, kv_format: str = "fp8") -> torch.Tensor:
    """Float64 attention on one stored cache. Query i of s sees keys 0..L-s+i, and gives zeros if there are none."""
    q, _, qo_indptr, kv_indptr, config = data
    out = q.new_zeros((*q.shape[:2], VALUE_WIDTH), dtype=torch.float64)
    for (q_begin, q_end), (kv_begin, kv_end) in zip(
        itertools.pairwise(qo_indptr.tolist()), itertools.pairwise(kv_indptr.tolist()), strict=True
    ):
        q_begin = max(q_begin, q_end - (kv_end - kv_begin))  # earlier queries see no key
        queries = q[q_begin:q_end].double() * config["sm_scale"]
        last_visible = torch.arange(kv_end - len(queries), kv_end, device=q.device)[:, None, None]
        chunk_outputs, chunk_lses = [], []
        for begin in range(kv_begin, kv_end, _CHUNK_TOKENS):
            end = min(begin + _CHUNK_TOKENS, kv_end)
            keys = _stored_keys(data, kv_format, begin, end)
            hidden = torch.arange(begin, end, device=q.device) > last_visible
            scores = (queries @ keys.T).masked_fill(hidden, -math.inf)
            # The fill mends the 0/0 of a query that sees none of this chunk.
            chunk_outputs.append(scores.softmax(-1).masked_fill(hidden, 0) @ keys[:, :VALUE_WIDTH])
            chunk_lses.append(scores.logsumexp(-1, keepdim=True))
        if chunk_outputs:
            out[q_begin:q_end] = (torch.stack(chunk_lses).softmax(0) * torch.stack(chunk_outputs)).sum(0)
    return out


def ref_kernel(data: input_t) -> output_t:
    """The answer from the FP8 cache, which is the one that the runner's reference reads."""
    return exact_attention(data).to(data[0].dtype)


def check_error(
    data: input_t, output: output_t, kv_format: str | None = None, error_bound: float = ERROR_BOUND
) -> Verdict:
    """Bound the error against the answer from `kv_format`'s cache, or if that is unknown from the nearest cache."""
    if mismatch := describe_mismatch(output, data[0][..., :VALUE_WIDTH]):
        return Verdict(False, f"wrong output: {mismatch}")
    if wild := int((~output.isfinite()).sum()):
        return Verdict(False, f"error bound failed: NaN or infinity in {wild} of {output.numel()} elements")
    errors = {
        name: relative_error(output, exact_attention(data, name)) for name in ([kv_format] if kv_format else data[1])
    }
    nearest = min(errors, key=errors.__getitem__)
    passed = errors[nearest] <= error_bound
    message = f"relative error {errors[nearest]:.2%} against the {nearest} cache (at most {error_bound:.1%})"
    return Verdict(passed, message if passed else f"error bound failed: {message}", nearest, errors[nearest])


check_official_rule = make_match_reference(ref_kernel, rtol=0.1, atol=0.1)


def judge(data: input_t, output: output_t, kv_format: str | None = None, error_bound: float = ERROR_BOUND) -> Verdict:
    """Apply the error bound and the official rule, which alone would pass all zeros at 8,192 tokens."""
    verdict = check_error(data, output, kv_format, error_bound)
    passed, message = check_official_rule(data, output)
    if passed:
        return verdict
    return verdict._replace(passed=False, message=f"official rule failed: {message}; {verdict.message}")


def check_implementation(data: input_t, output: output_t) -> tuple[bool, str]:
    verdict = judge(data, output)
    return verdict.passed, verdict.message
