"""Float64 attention on a Batch, many sequences at a time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mixed_mla_cli.bench.batch import SM_SCALE, WIDTHS, Batch

_CHUNK_TOKENS = {"cuda": 1 << 18, "cpu": 1 << 13}  # 1.1 GiB and 36 MiB of float64 keys


class Question(NamedTuple):
    """What decides the answer, besides the batch."""

    kv_format: str
    q_dtype: str
    causal: bool = True
    has_sinks: bool = False


def exact_answer(batch: Batch, question: Question) -> Tensor:
    """(total_q, heads, latent), from the stored cache and the Q that is passed."""
    q, q_scale = batch.q(question.q_dtype)
    queries = q.double() * SM_SCALE * (1 if q_scale is None else q_scale.double())
    device, cache = batch.device, batch.cache(question.kv_format)
    # A query with its own list of slots is a sequence of one query.
    lengths = [batch.topk] * len(q) if batch.topk else batch.lengths
    offsets = torch.arange(len(q) + 1, device=device) if batch.topk else batch.qo_indptr
    ranks = torch.arange(1 if batch.topk else max(batch.q_lens), device=device)
    step, answers = max(_CHUNK_TOKENS[device.type] // max(lengths), 1), []
    for first in range(0, len(lengths), step):
        sequences = torch.arange(first, min(first + step, len(lengths)), device=device)[:, None]
        positions = torch.arange(max(1, *lengths[first : first + step]), device=device)
        slots = batch.indices[first : first + step] if batch.topk else batch.slots_of(sequences, positions)
        rows, ends = offsets[sequences] + ranks, offsets[sequences + 1]  # padded to the most queries
        visible = (slots >= 0)[:, None]
        if question.causal and not batch.topk:
            visible = positions <= (batch.kv_lens[sequences] - (ends - rows))[..., None]
        keys = cache.at_slots(slots.clamp(min=0))
        scores = torch.einsum("bqhc,btc->bqht", queries[rows.clamp(max=len(q) - 1)], keys)
        total = scores.masked_fill_(~visible[:, :, None], -math.inf).logsumexp(-1, keepdim=True)
        if question.has_sinks:
            total = total.logaddexp(batch.sinks[:, None].double())
        weights = scores.sub_(total.nan_to_num(neginf=0.0)).exp_()  # zeros for a query with no keys
        answers.append(torch.einsum("bqht,btc->bqhc", weights, keys[..., : WIDTHS.latent])[rows < ends])
    return torch.cat(answers)


def worst_error(outputs: Sequence[Tensor], answer: Tensor) -> float:
    """The largest relative L2 error, or infinity for a NaN. Heads that only pad Q are left out."""
    distances = [(output.flatten(0, -3)[:, : answer.shape[1]] - answer).norm() for output in outputs]
    error = torch.stack(distances).max() / answer.norm().clamp(min=torch.finfo(answer.dtype).tiny)
    return error.nan_to_num(math.inf, math.inf).item()
