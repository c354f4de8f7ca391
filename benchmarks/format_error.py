"""Print the error that each cache format costs, as the table in docs/models.md. It runs on a CPU.

python -m benchmarks.format_error
"""

import copy
from typing import Any

import torch

import mixed_mla
from benchmarks.random_model import VOCABULARY, random_model
from mixed_mla.formats.registry import KV_FORMATS
from mixed_mla.integrations.transformers import enable

PROMPT_TOKENS, DECODED_TOKENS = 512, 64


def _distance(result: torch.Tensor, exact: torch.Tensor) -> float:
    return float((result.float() - exact).norm() / exact.norm())


def output_errors(rope_gain: float) -> list[float]:
    """Of 256 query rows on 2,048 tokens, all unit normal before the gain, against float32 on the unrounded tokens."""
    generator = torch.Generator().manual_seed(0)
    q, kv = torch.randn(1, 256, 576, generator=generator).bfloat16(), torch.randn(2048, 576, generator=generator)
    kv[:, 512:] *= rope_gain
    exact = (q.float() @ kv.T / 24).softmax(-1) @ kv[:, :512]
    caches: dict[str, Any] = {
        "bf16": (kv.bfloat16(), None),
        "fp8": mixed_mla.quantize_fp8(kv),
        "fp8_ds_mla": (mixed_mla.quantize_fp8_ds_mla(kv), None),
        "mxfp4": mixed_mla.quantize_mxfp4(kv),
    }
    kv_indptr = torch.tensor([0, len(kv)])
    return [
        _distance(mixed_mla.decode(q, rows, None, kv_indptr, sm_scale=1 / 24, kv_scale=scale), exact)
        for rows, scale in map(caches.__getitem__, KV_FORMATS)
    ]


@torch.no_grad()
def logit_errors(q_gain: float, rope_gain: float = 1) -> list[float]:
    """Of a float32 model of four layers, against the stock one. `rope_gain` leaves its function as it was."""
    stock = random_model(layers=4, q_gain=q_gain)
    for layer in stock.model.layers:
        attention = layer.self_attn
        attention.kv_a_proj_with_mqa.weight[512:] *= rope_gain
        attention.q_b_proj.weight.view(16, 192, -1)[:, 128:] /= rope_gain
    ids = torch.randint(1, VOCABULARY, (1, PROMPT_TOKENS + DECODED_TOKENS), generator=torch.Generator().manual_seed(0))
    exact, model, errors = stock(ids).logits[:, PROMPT_TOKENS:], copy.deepcopy(stock), []
    for kv_format in KV_FORMATS:
        enable(model, kv_format)
        cache = model(ids[:, :PROMPT_TOKENS]).past_key_values
        errors.append(_distance(model(ids[:, PROMPT_TOKENS:], past_key_values=cache).logits, exact))
    return errors


def measure() -> dict[str, list[float]]:
    """Relative L2 errors, in the order of KV_FORMATS."""
    return {
        "Logits, scores of deviation 0.6": logit_errors(1),
        "Logits, scores of deviation 2.4": logit_errors(4),
        "The same, with rope values x 100 and Q's rope / 100": logit_errors(4, 100),
        "One attention output": output_errors(1),
        "The same, with rope values x 100": output_errors(100),
    }


if __name__ == "__main__":
    print("| Error of |", *(f"`{name}` |" for name in KV_FORMATS))
    print("|---" * (1 + len(KV_FORMATS)) + "|")
    for title, errors in measure().items():
        print(f"| {title} |", *(f"{100 * error:.2g}% |" for error in errors))
