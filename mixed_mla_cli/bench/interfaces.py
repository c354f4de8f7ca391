"""The library's calls, set up on the competition's input so that they can be timed."""

from typing import Any, NamedTuple, cast

import torch

import mixed_mla
from mixed_mla.rows import Row
from mixed_mla_cli.bench.timing import Call
from mixed_mla_cli.project import Input


class Paging(NamedTuple):
    """Where each token of a ragged cache goes in a paged one."""

    page_size: int
    kv_lens: torch.Tensor  # int32 (batch,)
    page_indptr: torch.Tensor  # int32 (batch + 1,), into page_ids
    page_ids: torch.Tensor  # int32 (pages,)
    slots: torch.Tensor  # int64 (total_kv,)

    def scatter(self, rows: torch.Tensor) -> torch.Tensor:
        """One row a token, to one row a slot."""
        source = rows[: len(self.slots)].view(torch.uint8)  # torch cannot index FP4
        paged = source.new_zeros((len(self.page_ids) * self.page_size, *source.shape[1:]))
        return paged.index_copy_(0, self.slots, source).view(rows.dtype)

    def block_table(self) -> torch.Tensor:
        page_counts = self.page_indptr.diff()
        used = torch.arange(int(page_counts.max()), device=page_counts.device) < page_counts[:, None]
        return torch.zeros_like(used, dtype=torch.int32).masked_scatter_(used, self.page_ids)


def plan_pages(kv_indptr: torch.Tensor, page_size: int, *, shuffle: bool) -> Paging:
    kv_lens, device = kv_indptr.diff(), kv_indptr.device
    page_indptr = torch.nn.functional.pad(((kv_lens + page_size - 1) // page_size).cumsum(0), (1, 0))
    pages = int(page_indptr[-1])
    order = torch.randperm(pages, generator=torch.Generator().manual_seed(0)) if shuffle else torch.arange(pages)
    page_ids = order.to(device)
    sequence = torch.repeat_interleave(kv_lens.long())
    position = torch.arange(len(sequence), device=device) - kv_indptr[sequence]
    slots = page_ids[page_indptr[sequence] + position // page_size] * page_size + position % page_size
    return Paging(page_size, kv_lens, page_indptr.int(), page_ids.int(), slots)


def _cache_of(data: Input, kv_format: str) -> tuple[torch.Tensor, Any]:
    return (cache, None) if isinstance(cache := data[1][kv_format], torch.Tensor) else cache


def ragged_call(data: Input, kv_format: str, row: Row | None) -> Call:
    q, _, qo_indptr, kv_indptr, config = data
    kv, scale = _cache_of(data, kv_format)
    options = {"kv_scale": scale, "sm_scale": config["sm_scale"], "max_q_len": config["q_seq_len"], "row": row}
    return cast(Call, lambda: mixed_mla.decode(q, kv, qo_indptr, kv_indptr, **options))


def paged_call(data: Input, kv_format: str, row: Row | None, page_size: int) -> Call:
    paging = plan_pages(data[3], page_size, shuffle=True)
    kv, scale = _cache_of(data, kv_format)
    q = data[0].unflatten(0, (len(paging.kv_lens), -1))
    pages = paging.scatter(kv).view(torch.uint8).unflatten(0, (-1, page_size)).view(kv.dtype)
    scale = paging.scatter(scale) if kv_format == "mxfp4" else scale
    block_table = paging.block_table()
    options = {"kv_scale": scale, "sm_scale": data[4]["sm_scale"], "row": row}
    return cast(Call, lambda: mixed_mla.decode_paged(q, pages, block_table, paging.kv_lens, **options))


def graph_call(call: Call) -> Call:
    call()  # compiles, which capture forbids
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call()

    def replay() -> torch.Tensor:
        graph.replay()
        return out

    return replay
