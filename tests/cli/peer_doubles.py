"""Stand-ins for sgl_kernel 0.4.3 and FlashInfer 0.7.8: their arguments and refusals, over attention in plain torch."""

import sys
import types
from importlib.machinery import ModuleSpec

import torch

FP8 = torch.float8_e4m3fn


def attend(q, keys, scale, causal):
    """q (q_len, heads, 576) on keys (tokens, 576)."""
    scores = q.float() @ keys.float().T * scale
    hidden = torch.arange(len(keys)) > torch.arange(len(keys) - len(q), len(keys))[:, None]
    return (scores.masked_fill(hidden[:, None] & causal, -torch.inf).softmax(-1) @ keys[:, :512].float()).bfloat16()


def attend_pages(queries, pages, tables, lengths, scale, causal):
    assert lengths.dtype == tables[0].dtype == torch.int32
    keys = (pages[table].flatten(0, -2)[:length] for table, length in zip(tables, lengths, strict=True))
    return [attend(q, some, scale, causal) for q, some in zip(queries, keys, strict=True)]


def get_mla_metadata(
    cache_seqlens=None, num_q_tokens_per_head_k=None, num_heads_k=None, num_heads_q=None, is_fp8_kvcache=False
):
    if cache_seqlens is None:
        return "filled by the first call", None
    return (num_q_tokens_per_head_k, num_heads_k, is_fp8_kvcache), cache_seqlens.clone()


def flash_mla_with_kvcache(
    q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits=None, softmax_scale=None,
    causal=False, descale_q=None, descale_k=None, is_fp8_kvcache=False, indices=None,
):  # fmt: skip
    assert head_dim_v == 512 and k_cache.shape[1:3] == (64, 1) and q.ndim == 4
    if indices is not None:
        assert is_fp8_kvcache and not causal and num_splits is None and q.shape[2] in (64, 128)
        assert q.dtype == torch.bfloat16 and indices.dtype == torch.int32 and indices.shape[:2] == q.shape[:2]
        latent, scales, rope = (
            part.clone() for part in k_cache.flatten(0, 2).view(torch.uint8).split([512, 16, 128], 1)
        )
        latent = latent.view(FP8).float() * scales.view(torch.float32).repeat_interleave(128, 1)
        keys = torch.cat([latent, rope.view(torch.bfloat16)], 1)
        lists = zip(q.flatten(0, 1), indices.flatten(0, 1), strict=True)
        out = torch.cat([attend(one[None], keys[slots[slots >= 0]], softmax_scale, False) for one, slots in lists])
        return out.unflatten(0, q.shape[:2]), None
    assert tile_scheduler_metadata == (q.shape[1] * q.shape[2], 1, q.dtype == FP8) and num_splits.equal(cache_seqlens)
    assert q.dtype == k_cache.dtype and not is_fp8_kvcache
    if q.dtype == FP8:
        assert descale_q.shape == descale_k.shape == (1,)
        q, k_cache = q.float() * descale_q, k_cache.float() * descale_k
    return torch.stack(attend_pages(q, k_cache, block_table, cache_seqlens, softmax_scale, causal)), None


def get_scheduler_metadata(
    batch_size, max_seqlen_q, max_seqlen_k, num_heads, num_heads_k, headdim, cache_seqlens, *, headdim_v, cu_seqlens_q,
    page_size, causal,
):  # fmt: skip
    return batch_size, max_seqlen_q, max_seqlen_k, num_heads, num_heads_k, headdim, headdim_v, page_size, causal


def flash_attn_with_kvcache(
    q, k_cache, v_cache, *, qv, cache_seqlens, page_table, cu_seqlens_q, max_seqlen_q, softmax_scale, causal,
    scheduler_metadata=None,
):  # fmt: skip
    sizes = len(page_table), max_seqlen_q, page_table.shape[1] * 64, q.shape[1], 1, 64, 512, 64, causal
    assert scheduler_metadata in (None, sizes) and page_table.shape[1] == -(-cache_seqlens.max() // 64)
    queries, pages = torch.cat([qv, q], -1).split(cu_seqlens_q.diff().tolist()), torch.cat([v_cache, k_cache], -1)
    return torch.cat(attend_pages(queries, pages, page_table, cache_seqlens, softmax_scale, causal))


class BatchMLAPagedAttentionWrapper:
    def __init__(self, float_workspace_buffer, backend):
        assert backend == "fa3"

    def plan(self, *, metadata, num_heads, head_dim_ckv, head_dim_kpe, page_size, causal, sm_scale, **dtypes):
        assert (head_dim_ckv, head_dim_kpe) == (512, 64) and set(dtypes) == {"q_data_type", "kv_data_type"}
        self.planned = *metadata, sm_scale, causal
        self.sizes = (num_heads, 576), (page_size, 576)

    def run(self, *, query, kv_cache, out):
        qo_indptr, kv_indptr, kv_indices, *rest = self.planned
        assert (query.shape[1:], kv_cache.shape[1:]) == self.sizes
        queries, tables = query.split(qo_indptr.diff().tolist()), kv_indices.split(kv_indptr.diff().tolist())
        out.copy_(torch.cat(attend_pages(queries, kv_cache, tables, *rest)))


def install(monkeypatch):
    contents = {
        "sgl_kernel": [],
        "sgl_kernel.flash_mla": [get_mla_metadata, flash_mla_with_kvcache],
        "sgl_kernel.flash_attn": [get_scheduler_metadata, flash_attn_with_kvcache],
        "flashinfer": [],
        "flashinfer.mla": [BatchMLAPagedAttentionWrapper],
    }
    for name, members in contents.items():
        module = types.ModuleType(name)
        vars(module).update({member.__name__: member for member in members}, __spec__=ModuleSpec(name, None))
        monkeypatch.setitem(sys.modules, name, module)
    sys.modules["flashinfer.mla"].MLAPlanMetadata = types.SimpleNamespace(csr=lambda *tensors: tensors)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
