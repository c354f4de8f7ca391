"""Other libraries' MLA decode. Each is planned once for a batch, outside the timing, and then serves every layer."""

import functools
from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from mixed_mla.device import DeviceInfo
from mixed_mla_cli.bench.batch import SM_SCALE, WIDTHS, Batch, Scaled
from mixed_mla_cli.bench.suites import Case
from mixed_mla_cli.bench.timing import Call

Bind = Callable[[Scaled], Call]  # from one layer's cache to its call

_FLASHINFER_WORKSPACE_BYTES = 128 << 20
_AITER_BUFFERS = (
    *("work_meta_data", "work_indptr", "work_info_set"),
    *("reduce_indptr", "reduce_final_map", "reduce_partial_map"),
)


def _new_output(batch: Batch) -> Tensor:
    return torch.empty((sum(batch.q_lens), batch.heads, WIDTHS.latent), dtype=torch.bfloat16, device=batch.device)


def _plan_flash_mla(dtype: str, batch: Batch) -> Bind:
    """Q and the cache are both in `dtype`."""
    from sgl_kernel.flash_mla import flash_mla_with_kvcache, get_mla_metadata

    flat_q, q_scale = batch.q(dtype)
    plan = get_mla_metadata(batch.kv_lens, batch.q_lens[0] * batch.heads, 1, is_fp8_kvcache=dtype == "fp8")
    q, rest = batch.by_sequence(flat_q), (batch.block_table, batch.kv_lens, WIDTHS.latent, *plan)
    attend = functools.partial(flash_mla_with_kvcache, softmax_scale=SM_SCALE, causal=True, descale_q=q_scale)
    return lambda cache: lambda: attend(q, cache.values, *rest, descale_k=cache.scale)[0]


def _plan_flash_mla_sparse(batch: Batch) -> Bind:
    """It takes 64 or 128 heads, so engines pad Q. The first call fills the plan in."""
    from sgl_kernel.flash_mla import flash_mla_with_kvcache, get_mla_metadata

    q = batch.by_sequence(torch.nn.functional.pad(batch.q("bf16").values, (0, 0, 0, -batch.heads % 64)))
    rest, indices = (None, None, WIDTHS.latent, get_mla_metadata()[0]), batch.by_sequence(batch.indices)
    attend = functools.partial(flash_mla_with_kvcache, softmax_scale=SM_SCALE, is_fp8_kvcache=True, indices=indices)
    return lambda cache: lambda: attend(q, cache.values.view(torch.float8_e4m3fn), *rest)[0]


def _plan_flash_attention(batch: Batch) -> Bind:
    """The rope columns are its Q and K, and the latent ones its second Q and its V."""
    from sgl_kernel import flash_attn

    q, max_q_len = batch.q("bf16").values, max(batch.q_lens)
    table = batch.block_table[:, : batch.longest_pages].contiguous()  # it picks its splits from the table's width
    shared = {"cache_seqlens": batch.kv_lens, "cu_seqlens_q": batch.qo_indptr, "causal": True}
    sizes = len(table), max_q_len, table.shape[1] * batch.page_size, batch.heads, 1, WIDTHS.rope
    options = {"qv": q[..., : WIDTHS.latent], "page_table": table, "max_seqlen_q": max_q_len, "softmax_scale": SM_SCALE}

    def bind(cache: Scaled) -> Call:
        tensors = q[..., WIDTHS.latent :], cache.values[..., WIDTHS.latent :], cache.values[..., : WIDTHS.latent]
        return functools.partial(flash_attn.flash_attn_with_kvcache, *tensors, **shared, **options)

    try:
        plan = flash_attn.get_scheduler_metadata(*sizes, headdim_v=WIDTHS.latent, page_size=batch.page_size, **shared)
        bind(batch.cache("bf16"))(scheduler_metadata=plan)
        options["scheduler_metadata"] = plan
    except (AttributeError, RuntimeError) as error:  # not every build has the separate planner
        print(f"FlashAttention 3 plans in each call, since it could not beforehand: {error}".partition("\n")[0])
    return bind


def _plan_flashinfer(batch: Batch) -> Bind:
    """The bf16 cache, since FlashInfer reads it faster than the FP8 one."""
    from flashinfer.mla import BatchMLAPagedAttentionWrapper, MLAPlanMetadata

    q = batch.q("bf16").values
    backend = "fa3" if torch.cuda.get_device_capability(batch.device)[0] == 9 else "fa2"
    workspace = q.new_zeros(_FLASHINFER_WORKSPACE_BYTES, dtype=torch.uint8)
    wrapper = BatchMLAPagedAttentionWrapper(workspace, backend=backend)
    wrapper.plan(
        metadata=MLAPlanMetadata.csr(batch.qo_indptr, batch.page_indptr, batch.page_ids, batch.kv_lens),
        num_heads=batch.heads,
        head_dim_ckv=WIDTHS.latent,
        head_dim_kpe=WIDTHS.rope,
        page_size=batch.page_size,
        causal=max(batch.q_lens) > 1,
        sm_scale=SM_SCALE,
        q_data_type=q.dtype,
        kv_data_type=q.dtype,
    )

    def attend(pages: Tensor, out: Tensor) -> Tensor:
        wrapper.run(query=q, kv_cache=pages, out=out)
        return out

    return lambda cache: functools.partial(attend, cache.values[:, :, 0], _new_output(batch))


def _plan_aiter(batch: Batch) -> Bind:
    """`mla_decode_fwd` in persistent mode, on a list of slots, as engines call it. Shares no code with our backend."""
    import aiter
    from aiter.mla import mla_decode_fwd

    (q, q_scale), count, q_len = batch.q("fp8"), len(batch.q_lens), max(batch.q_lens)
    sequences = torch.repeat_interleave(batch.kv_lens.long())
    kv_indptr = torch.nn.functional.pad(batch.kv_lens.cumsum(0), (1, 0)).int()
    slots = batch.slots_of(sequences, torch.arange(len(sequences), device=batch.device) - kv_indptr[sequences]).int()
    last_page_lens = torch.ones_like(batch.kv_lens)
    sizes = aiter.get_mla_metadata_info_v1(count, q_len, batch.heads, q.dtype, q.dtype, is_sparse=False)
    plan = {name: q.new_empty(size, dtype=dtype) for name, (size, dtype) in zip(_AITER_BUFFERS, sizes, strict=True)}
    addresses, work_indptr, work_info_set, *merges = plan.values()
    buffers = (addresses, work_info_set, work_indptr, *merges)  # the planner alone takes them in this order
    planning = {"max_seqlen_qo": q_len, "dtype_q": q.dtype, "dtype_kv": q.dtype}
    planning["uni_seqlen_qo"] = q_len if batch.has_equal_queries else -1
    aiter.get_mla_metadata_v1(batch.qo_indptr, kv_indptr, last_page_lens, batch.heads, 1, True, *buffers, **planning)
    indices = batch.qo_indptr, kv_indptr, slots, last_page_lens

    def attend(kv: Tensor, kv_scale: Tensor | None, out: Tensor) -> Tensor:
        mla_decode_fwd(q, kv, out, *indices, q_len, sm_scale=SM_SCALE, q_scale=q_scale, kv_scale=kv_scale, **plan)
        return out

    return lambda cache: functools.partial(attend, cache.values.flatten(0, 1)[:, None], cache.scale, _new_output(batch))


class Peer(NamedTuple):
    name: str
    package: str
    archs: tuple[str, ...]  # how the names of those that it runs on begin
    kv_format: str
    q_dtype: str
    plan: Callable[[Batch], Bind]
    takes_ragged_queries: bool = True
    is_sparse: bool = False

    def runs(self, case: Case) -> bool:
        has_form = self.takes_ragged_queries or len(set(case.q_lens)) == 1
        return case.group.has_peers and has_form and self.is_sparse == bool(case.topk)


PEERS = (
    Peer("flashmla-fp8", "sgl_kernel", ("sm90",), "fp8", "fp8", functools.partial(_plan_flash_mla, "fp8"), False),
    Peer("flashmla-bf16", "sgl_kernel", ("sm90",), "bf16", "bf16", functools.partial(_plan_flash_mla, "bf16"), False),
    Peer("flashmla-sparse", "sgl_kernel", ("sm90", "sm10"), "fp8_ds_mla", "bf16", _plan_flash_mla_sparse, False, True),
    Peer("fa3", "sgl_kernel", ("sm90",), "bf16", "bf16", _plan_flash_attention),
    Peer("flashinfer", "flashinfer", ("sm",), "bf16", "bf16", _plan_flashinfer),
    Peer("aiter", "aiter", ("gfx",), "fp8", "fp8", _plan_aiter),
)


def installed_peers(device_info: DeviceInfo) -> list[Peer]:
    return [peer for peer in PEERS if device_info.arch.startswith(peer.archs) and find_spec(peer.package)]
