"""Other libraries' MLA decode, planned outside the timing."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

import torch

from mixed_mla import quantize_fp8
from mixed_mla.device import DeviceInfo
from mixed_mla.problem import KEY_WIDTH, ROPE_WIDTH, VALUE_WIDTH
from mixed_mla_cli.bench.interfaces import plan_pages
from mixed_mla_cli.bench.timing import Call
from mixed_mla_cli.project import Input

_FLASHINFER_PAGE_SIZE = 64
_FLASHINFER_WORKSPACE_BYTES = 128 << 20
_AITER_BUFFERS = (
    "work_meta_data",
    "work_indptr",
    "work_info_set",
    "reduce_indptr",
    "reduce_final_map",
    "reduce_partial_map",
)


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
    """`mla_decode_fwd` in persistent mode, with page size 1 and Q already in FP8. Shares no code with our backend."""
    import aiter
    from aiter.mla import mla_decode_fwd

    q, kv_data, qo_indptr, kv_indptr, config = data
    (kv, kv_scale), (q_fp8, q_scale) = kv_data["fp8"], quantize_fp8(q)
    batch, q_len, heads = config["batch_size"], config["q_seq_len"], config["num_heads"]
    last_page_lens = torch.ones_like(kv_indptr[1:])
    sizes = aiter.get_mla_metadata_info_v1(batch, q_len, heads, q_fp8.dtype, kv.dtype, is_sparse=False)
    plan = {name: q.new_empty(size, dtype=dtype) for name, (size, dtype) in zip(_AITER_BUFFERS, sizes, strict=True)}
    addresses, work_indptr, work_info_set, *merges = plan.values()
    buffers = (addresses, work_info_set, work_indptr, *merges)  # the planner alone takes them in this order
    planning = {"max_seqlen_qo": q_len, "uni_seqlen_qo": q_len, "dtype_q": q_fp8.dtype, "dtype_kv": kv.dtype}
    aiter.get_mla_metadata_v1(qo_indptr, kv_indptr, last_page_lens, heads, 1, True, *buffers, **planning)
    out = q.new_empty((*q.shape[:2], VALUE_WIDTH))
    page_ids = torch.arange(len(kv), dtype=torch.int32, device=q.device)
    tensors = (q_fp8, kv[:, None], out, qo_indptr, kv_indptr, page_ids, last_page_lens)

    def call() -> torch.Tensor:
        mla_decode_fwd(*tensors, q_len, sm_scale=config["sm_scale"], q_scale=q_scale, kv_scale=kv_scale, **plan)
        return out

    return call


FLASHINFER = Peer("flashinfer", "bf16", _prepare_flashinfer)
AITER = Peer("aiter", "fp8", _prepare_aiter)


def installed_peer(device_info: DeviceInfo) -> Peer | None:
    peer = AITER if device_info.is_amd else FLASHINFER
    return peer if device_info.arch != "cpu" and find_spec(peer.name) else None
