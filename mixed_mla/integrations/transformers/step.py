"""Where the tokens of one forward pass lie in a paged cache.

Padding takes no slot, so a sequence's tokens are consecutive wherever its mask has gaps. Page j of sequence i is
j x batch + i: a cache grows at its end, and all its layers share one block table.
"""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, sdpa_mask

PAGE_SIZE = 64


class Indices(NamedTuple):
    slots: Tensor  # (batch, q_len) for the new tokens, with -1 for padding
    block_table: Tensor
    kv_lens: Tensor
    # Only if some new tokens are padding: the others' rows in (batch x q_len), and which of those each sequence owns.
    query_rows: Tensor | None
    qo_indptr: Tensor | None


class Step:
    """transformers makes one for each forward pass, as it would a mask, and hands it to every layer."""

    ndim = 0  # for a static cache generate() feeds this back in as the mask, before a layer can refuse that cache

    def __init__(self, **mask_arguments: Any) -> None:
        self._arguments = mask_arguments
        self._indices: dict[torch.device, Indices] = {}

    @cached_property
    def sdpa_mask(self) -> Tensor | None:
        return sdpa_mask(**self._arguments)

    @cached_property
    def is_token(self) -> Tensor:
        """(batch, cached + new columns), False for padding. It is on the host, which costs the pass's only sync."""
        if self._arguments["mask_function"] is not causal_mask_function:
            raise ValueError("with a paged cache the model must be causal, got another mask function")
        size, mask = (self._arguments["batch_size"], self._arguments["kv_length"]), self._arguments["attention_mask"]
        if mask is None:
            return torch.ones(size, dtype=torch.bool, device="cpu")
        if mask.shape != size:
            raise ValueError(f"attention_mask must be {size}, for the cached and new tokens, got {tuple(mask.shape)}")
        return mask.to("cpu", copy=True)

    def indices(self, device: torch.device) -> Indices:
        if device not in self._indices:
            self._indices[device] = Indices._make(x if x is None else x.to(device) for x in self._host_indices())
        return self._indices[device]

    def _host_indices(self) -> Indices:
        batch, q_len = len(self.is_token), self._arguments["q_length"]
        is_query, kv_lens = self.is_token[:, -q_len:], self.is_token.sum(1)
        q_lens = is_query.sum(1)
        pages = max(-(-int(kv_lens.max()) // PAGE_SIZE), 1)
        table = torch.arange(pages * batch, device="cpu").view(pages, batch).T.contiguous()
        positions = ((kv_lens - q_lens)[:, None] + is_query.cumsum(1) - 1).clamp(min=0)
        slots = (table.gather(1, positions // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE).where(is_query, -1)
        if is_query.all():
            return Indices(slots, table.int(), kv_lens.int(), None, None)
        qo_indptr = torch.nn.functional.pad(q_lens.cumsum(0), (1, 0))
        return Indices(slots, table.int(), kv_lens.int(), is_query.flatten().nonzero()[:, 0], qo_indptr.int())
