"""Finding skipped tokens, which an error bound cannot: dropping 64 of 8,192 costs only 3.5%.

A head whose query is twice a token's key scores that token about 48 and every other about 0 +- 2. So the token decides
the head's output, which is its value if it was attended and something unrelated if it was not.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from mixed_mla.problem import VALUE_WIDTH
from mixed_mla_cli.project import Input

_MISS_DISTANCE = 0.5  # relative L2: MXFP4 moves a value by about 0.12, and another token's is about 1.4 away


class Coverage(NamedTuple):
    probed: int
    missed: list[tuple[int, int]]  # (sequence, position)


def _probe_positions(kv_lens: list[int], count: int) -> torch.Tensor:
    """(batch, count): each sequence's first and last token, then the others in a random order, repeated to fill."""
    generator = torch.Generator().manual_seed(0)
    rows = []
    for length in kv_lens:
        inner = torch.randperm(max(length - 2, 0), generator=generator) + 1
        order = torch.cat([torch.tensor([0, length - 1]), inner])
        rows.append(order[torch.arange(count) % len(order)])
    return torch.stack(rows)


def probe_tokens(custom_kernel: Callable[[Input], torch.Tensor], data: Input, most_calls: int) -> Coverage:
    """Each call makes one token decisive for each head of each sequence's last query, which sees every key."""
    q, kv_data, qo_indptr, kv_indptr, _ = data
    heads, kv_lens = q.shape[1], kv_indptr.diff()
    live = kv_lens.nonzero()[:, 0]
    calls = min(most_calls, -(-int(kv_lens.max()) // heads))
    tokens = kv_indptr[live, None] + _probe_positions(kv_lens[live].tolist(), calls * heads).to(q.device)
    last_queries = qo_indptr[live + 1] - 1
    attended = []
    for decisive in tokens.split(heads, dim=1):
        keys = kv_data["bf16"][decisive, 0]
        out = custom_kernel((q.index_put((last_queries,), 2 * keys), *data[1:]))
        values = keys[..., :VALUE_WIDTH].float()
        attended.append((out[last_queries] - values).norm(dim=-1) < _MISS_DISTANCE * values.norm(dim=-1))
    missed = tokens[~torch.cat(attended, dim=1)].unique().int()
    sequences = torch.bucketize(missed, kv_indptr, right=True) - 1
    places = zip(sequences.tolist(), (missed - kv_indptr[sequences]).tolist(), strict=True)
    return Coverage(len(tokens.unique()), list(places))
