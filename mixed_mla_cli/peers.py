"""Other libraries' MLA decode, planned outside the timing."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

import torch

from mixed_mla.formats import quantize_fp8
from mixed_mla.machine import Machine
from mixed_mla.problem import KEY_WIDTH, ROPE_WIDTH, VALUE_WIDTH
from mixed_mla_cli.interfaces import plan_pages
from mixed_mla_cli.project import Input
from mixed_mla_cli.timing import Call

_FLASHINFER_PAGE_SIZE = 64
_FLASHINFER_WORKSPACE_BYTES = 128 << 20


class Peer(NamedTuple):
    name: str  # of its module
    kv_format: str
    prepare: Callable[[Input], Call]


def _prepare_flashinfer(data: Input) -> Call:
    """The bf16 cache, since FlashInfer reads it faster than the FP8 one."""
    from flashinfer.mla import BatchMLAPagedAttentionWrapper, MLAPlanMetadata

    q, kv_data, qo_indptr, kv_indptr, config = data
    paging = plan_pages(kv_indptr, _FLASHINFER_PAGE_SIZE, shuffle=False)
    pages = paging.scatter(kv_data["bf16"]).view(-1, _FLASHINFER_PAGE_SIZE, KEY_WIDTH)
    backend = "fa3" if torch.cuda.get_device_capability(q.device)[0] == 9 else "fa2"
    wrapper = BatchMLAPagedAttentionWrapper(
        q.new_zeros(_FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8), backend=backend
    )
    wrapper.plan(
        metadata=MLAPlanMetadata.csr(qo_indptr, paging.page_indptr, paging.page_ids, paging.kv_lens),
        num_heads=config["num_heads"],
        head_dim_ckv=VALUE_WIDTH,
        head_dim_kpe=ROPE_WIDTH,
        page_size=_FLASHINFER_PAGE_SIZE,
        causal=config["q_seq_len"] > 1,
        sm_scale=config["sm_scale"],
        q_data_type=q.dtype,
        kv_data_type=pages.dtype,
    )
    out = q.new_empty((*q.shape[:2], VALUE_WIDTH))

    def call() -> torch.Tensor:
        wrapper.run(query=q, kv_cache=pages, out=out)
        return out

    return call


def _prepare_aiter(data: Input) -> Call:
    """`mla_decode_fwd` with its defaults, page size 1, and Q already in FP8."""
    from aiter.mla import mla_decode_fwd

    q, kv_data, qo_indptr, kv_indptr, config = data
    kv, kv_scale = kv_data["fp8"]
    q_fp8, q_scale = quantize_fp8(q)
    out = q.new_empty((*q.shape[:2], VALUE_WIDTH))
    page_ids = torch.arange(len(kv), dtype=torch.int32, device=q.device)
    last_page_lens = torch.ones_like(kv_indptr[1:])
    tensors = (q_fp8, kv[:, None], out, qo_indptr, kv_indptr, page_ids, last_page_lens)

    def call() -> torch.Tensor:
        mla_decode_fwd(*tensors, config["q_seq_len"], sm_scale=config["sm_scale"], q_scale=q_scale, kv_scale=kv_scale)
        return out

    return call


FLASHINFER = Peer("flashinfer", "bf16", _prepare_flashinfer)
AITER = Peer("aiter", "fp8", _prepare_aiter)


def installed_peer(machine: Machine) -> Peer | None:
    peer = AITER if machine.is_amd else FLASHINFER
    return peer if machine.arch != "cpu" and find_spec(peer.name) else None
