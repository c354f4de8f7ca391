"""Finding skipped tokens, which an error bound cannot: dropping 64 of 8,192 costs only 3.5%.

A probe is a call on a cache made for it. Up to 512 adjacent tokens of each sequence have a value of 1 in a column of
their own, and all other values are 0. So each column of the output is one token's softmax weight, and floating point
shows it however small it is.

Q is all ones and the rope columns are 1 or -1, so that every cache format holds them exactly. The probed tokens' scores
fall from 2.7 to -2.7, and all others are 0. So the lowest scores are always among the probed, and yet no weight is
small enough to vanish if it is rounded to FP8.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from mixed_mla import quantize_fp8, quantize_fp8_ds_mla, quantize_mxfp4
from mixed_mla_cli.project import Input

_LATENT, _ROPE = 512, 64
_UNPROBED = _LATENT  # the row of `_keys` for the other tokens
_TOLERANCE = 0.5  # of a weight. Rounding to FP8 moves the smallest by up to a quarter


class Coverage(NamedTuple):
    """Tokens are named by (sequence, position)."""

    probed: int
    skipped: list[tuple[int, int]]
    misweighted: list[tuple[int, int]]  # counted more than once, or NaN


def probes_needed(data: Input) -> int:
    """For every token."""
    return -(-int(data[3].diff().max()) // _LATENT)


def _keys(device: torch.device) -> torch.Tensor:
    """(513, 1, 576): a token for each column, and one with no value."""
    positives = torch.cat([torch.linspace(_ROPE, 0, _LATENT).round(), torch.tensor([_ROPE // 2])])
    rope = torch.where(torch.arange(_ROPE) < positives[:, None], 1.0, -1.0)
    return torch.cat([torch.eye(_LATENT + 1, _LATENT), rope], 1)[:, None].to(device, torch.bfloat16)


def _take(table: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    return table.view(torch.uint8)[rows].view(table.dtype)  # torch cannot index the narrow floats


def probe_tokens(custom_kernel: Callable[[Input], torch.Tensor], data: Input, calls: int) -> Coverage:
    """Measures every head of each sequence's last query, which sees every key. `data` gives only the shapes."""
    q, kv_data, qo_indptr, kv_indptr, config = data
    lengths = kv_indptr.diff().long()
    sequences = torch.repeat_interleave(lengths)
    positions = torch.arange(len(sequences), device=q.device) - kv_indptr[sequences]
    length = lengths[sequences]
    # Counted from before the end, so that the first probe has both ends of a sequence.
    ranks = torch.where(length > _LATENT, (positions + _LATENT // 2) % length, positions)
    probe_of = ranks // _LATENT
    columns = ranks % _LATENT * (_LATENT - 1) // (length - probe_of * _LATENT - 1).clamp(1, _LATENT - 1)

    keys = _keys(q.device)
    (fp8, fp8_scale), (mxfp4, mxfp4_scales) = quantize_fp8(keys), quantize_mxfp4(keys)
    exponentials = (keys.double().sum((1, 2)) * config["sm_scale"]).exp()
    padding = columns.new_full((len(kv_data["mxfp4"][1]) - len(columns),), _UNPROBED)

    def attend(rows: torch.Tensor) -> torch.Tensor:
        caches = {
            "bf16": keys[rows],
            "fp8": (_take(fp8, rows), fp8_scale.clone()),
            "mxfp4": (_take(mxfp4, rows), _take(mxfp4_scales, torch.cat([rows, padding]))),
        }
        if "fp8_ds_mla" in kv_data:
            caches["fp8_ds_mla"] = _take(quantize_fp8_ds_mla(keys), rows)
        return custom_kernel((torch.ones_like(q), caches, qo_indptr.clone(), kv_indptr.clone(), dict(config)))

    is_low, is_off = torch.zeros((2, len(sequences)), dtype=torch.bool, device=q.device)
    for probe in range(calls):
        is_probed = probe_of == probe
        rows = torch.where(is_probed, columns, _UNPROBED)
        totals = exponentials.new_zeros(len(lengths)).index_add_(0, sequences, exponentials[rows])
        owners, places = sequences[is_probed], columns[is_probed]
        weights = attend(rows)[qo_indptr[owners + 1] - 1, :, places]
        ratios = weights / (exponentials[places] / totals[owners])[:, None]
        is_low[is_probed] = (ratios.abs() < 1 - _TOLERANCE).any(1)
        is_off[is_probed] = ~((ratios - 1).abs() <= _TOLERANCE).all(1)

    def named(flags: torch.Tensor) -> list[tuple[int, int]]:
        return list(zip(sequences[flags].tolist(), positions[flags].tolist(), strict=True))

    return Coverage(int((probe_of < calls).sum()), named(is_low), named(is_off & ~is_low))
