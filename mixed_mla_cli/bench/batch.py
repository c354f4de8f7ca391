"""One decode step as an engine holds it: queries, a paged cache in any format, and the tensors that index it."""

import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

import mixed_mla
from mixed_mla.formats.registry import CACHE_FORMATS
from mixed_mla.problem import Widths
from mixed_mla_cli.bench.suites import Case

WIDTHS = Widths()
SM_SCALE = WIDTHS.columns**-0.5  # with unit normal values, it gives unit normal scores
_ENGINE_CONTEXT = 163_840  # DeepSeek-V3's, in tokens: 2,560 pages of 64


class Scaled(NamedTuple):
    """Stored values, and their scale if they have one."""

    values: Tensor
    scale: Tensor | None = None

    def clone(self) -> "Scaled":
        values, scale = (t if t is None else t.view(torch.uint8).clone().view(t.dtype) for t in self)
        assert values is not None
        return Scaled(values, scale)

    def at_slots(self, slots: Tensor) -> Tensor:
        """A cache's tokens in float64, shaped like `slots` with a last axis of columns."""

        def rows(stored: Tensor) -> Tensor:  # as bytes, since torch cannot index the narrow floats
            return stored.view(torch.uint8).flatten(0, -2)[slots.flatten()].view(stored.dtype)

        scale = rows(self.scale) if self.scale is not None and self.scale.ndim == 2 else self.scale
        return mixed_mla.dequantize(rows(self.values), scale, torch.float64).unflatten(0, slots.shape)


_QUANTIZERS = {
    "bf16": Scaled,
    "fp8": lambda x: Scaled(*mixed_mla.quantize_fp8(x)),
    "fp8_ds_mla": lambda x: Scaled(mixed_mla.quantize_fp8_ds_mla(x)),
    "mxfp4": lambda x: Scaled(*mixed_mla.quantize_mxfp4(x)),
}


class Paging(NamedTuple):
    page_size: int = 64
    is_shuffled: bool = True
    table_width: int = 0  # at least


def paging_for(suite: str, page_size: int = 64) -> Paging:
    """Engines size the block table for their longest context."""
    return Paging(page_size, True, -(-_ENGINE_CONTEXT // page_size) if suite == "serving" else 0)


class Batch:
    """Unit normal values, made on the device. Each form of Q and of the cache is made once, when first asked for."""

    def __init__(self, case: Case, paging: Paging, device: torch.device, seed: int) -> None:
        self.device, self.heads, self.page_size = device, case.workload.heads, paging.page_size
        self.q_lens, self.lengths, self.topk = case.q_lens, case.workload.kv_lens, case.topk
        self._generator = torch.Generator(device).manual_seed(seed)
        page_counts = [-(-length // self.page_size) for length in self.lengths]
        self.pages, self.longest_pages = sum(page_counts), max(page_counts)

        self.kv_lens, self.qo_indptr = self._ints(self.lengths), self._offsets(self.q_lens)
        self.page_indptr = self._offsets(page_counts)  # into page_ids
        self.page_ids = torch.arange(self.pages, dtype=torch.int32, device=device)
        if paging.is_shuffled:
            self.page_ids = torch.randperm(self.pages, generator=self._generator, device=device).int()
        columns = torch.arange(max(self.longest_pages, paging.table_width), device=device)
        used = columns < self.page_indptr.diff()[:, None]
        self.block_table = torch.zeros_like(used, dtype=torch.int32).masked_scatter_(used, self.page_ids)
        self.sinks = torch.linspace(0, 10, self.heads, device=device)  # up to about the LSE, so that they count
        self._queries = {"bf16": Scaled(self._normal(sum(self.q_lens), self.heads, WIDTHS.columns))}
        self._caches: dict[str, Scaled] = {}

    def _ints(self, values: Iterable[int]) -> Tensor:
        return torch.tensor(list(values), dtype=torch.int32, device=self.device)

    def _offsets(self, counts: Iterable[int]) -> Tensor:
        return self._ints(itertools.accumulate(counts, initial=0))

    def _normal(self, *size: int) -> Tensor:
        return torch.randn(size, dtype=torch.bfloat16, device=self.device, generator=self._generator)

    @property
    def has_equal_queries(self) -> bool:
        return len(set(self.q_lens)) == 1

    def q(self, dtype: str) -> Scaled:
        """(total_q, heads, columns), in "bf16" or "fp8"."""
        if dtype not in self._queries:
            self._queries[dtype] = _QUANTIZERS[dtype](self._queries["bf16"].values)
        return self._queries[dtype]

    def by_sequence(self, flat: Tensor) -> Tensor:
        """(total_q, ...) as (batch, q_len, ...)."""
        return flat.unflatten(0, (len(self.q_lens), -1))

    def cache(self, kv_format: str) -> Scaled:
        """(pages, page_size, 1, width). Every format holds the same values, but for its rounding."""
        if not self._caches:
            self._caches["bf16"] = Scaled(self._normal(self.pages, self.page_size, 1, WIDTHS.columns))
        if kv_format not in self._caches:
            self._caches[kv_format] = _QUANTIZERS[kv_format](self._caches["bf16"].values)
        return self._caches[kv_format]

    def blank_cache(self, kv_format: str) -> Scaled:
        """Laid out as `cache` is, but left unwritten: enough to choose a row and compile it."""
        page, scale = _QUANTIZERS[kv_format](self._normal(1, self.page_size, 1, WIDTHS.columns))
        if scale is not None and scale.ndim == 2:
            scale = scale.new_empty(CACHE_FORMATS[kv_format].padded_scale_shape(self.pages * self.page_size, WIDTHS))
        return Scaled(page.new_empty((self.pages, *page.shape[1:])), scale)

    def slots_of(self, sequences: Tensor, positions: Tensor) -> Tensor:
        """The slot of each position of its sequence, or -1 past the end."""
        pages = self.block_table[sequences, (positions // self.page_size).clamp(max=self.longest_pages - 1)]
        return (pages * self.page_size + positions % self.page_size).where(positions < self.kv_lens[sequences], -1)

    @functools.cached_property
    def indices(self) -> Tensor:
        """int32 (total_q, topk): for each query, distinct slots of its own sequence in random order, then -1."""
        sequences = torch.repeat_interleave(self.qo_indptr.diff().long())[:, None]
        positions = torch.arange(max(*self.lengths, self.topk), device=self.device)
        scores = torch.rand((len(sequences), len(positions)), device=self.device, generator=self._generator)
        chosen = scores.where(positions < self.kv_lens[sequences], -1).topk(self.topk).indices
        return self.slots_of(sequences, chosen).int()
