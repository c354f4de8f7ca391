"""Decode runs here. Prefill, absorption and writing the cache stay with vLLM's common MLA code."""

import functools
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, AttentionType, MultipleOf

from mixed_mla.api.cache import allocate_cache
from mixed_mla.api.decode import decode_paged
from mixed_mla.api.warmup import warmup
from mixed_mla.integrations.vllm import NAME

_PREFERRED_PAGE_SIZE = 64  # a whole tile then needs only one page id


@dataclass
class DecodeMetadata(MLACommonDecodeMetadata):
    qo_indptr: Tensor | None  # None if each sequence has one query


class MixedMLAMetadataBuilder(MLACommonMetadataBuilder):
    """There is nothing to plan: the kernel reads vLLM's own buffers, whose addresses a graph can keep."""

    _cudagraph_support: ClassVar[Any] = AttentionCGSupport.UNIFORM_BATCH
    query_len_support: ClassVar[Any] = QueryLenSupport.VARLEN
    supports_non_causal_multi_token_decode: ClassVar[bool] = True
    # Up to this many queries a sequence count as decode: they cost fewer flops than prefill's expanding of the cache.
    reorder_batch_threshold: int = 128

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # With context parallelism, a rank's own lengths do not advance between draft steps.
        self.supports_draft_decode_metadata_update = self.dcp_world_size == 1
        widths = self.mla_dims.kv_lora_rank, self.mla_dims.qk_rope_head_dim
        cache = kv_cache_spec.block_size, widths, kv_cache_spec.dtype, device
        _compile(*cache, self.num_heads * self.dcp_world_size, self.model_config.dtype, self.reorder_batch_threshold)

    def _build_decode(
        self,
        *,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        query_start_loc_device: Tensor,
        num_decode_tokens: int,
        max_query_len: int,
        dcp_tot_seq_lens_device: Tensor | None,
        **unused: Any,
    ) -> DecodeMetadata:
        has_one_each = max_query_len == 1 and num_decode_tokens == len(seq_lens_device)
        return DecodeMetadata(
            block_table=block_table_tensor,
            seq_lens=seq_lens_device,
            dcp_tot_seq_lens=dcp_tot_seq_lens_device,
            qo_indptr=None if has_one_each else query_start_loc_device,
        )

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """The lengths, which vLLM advances in place, are all that changes."""


@functools.cache  # vLLM makes several builders for one kind of layer
def _compile(
    page_size: int,
    widths: tuple[int, int],
    kv_dtype: torch.dtype,
    device: torch.device,
    heads: int,
    q_dtype: torch.dtype,
    max_q_len: int,
) -> None:
    kv_format = "fp8" if kv_dtype.itemsize == 1 else "bf16"
    kv_pages, kv_scale = allocate_cache(1, page_size, kv_format, device, widths=widths, dtype=kv_dtype)
    calls = "decode_paged", "decode_paged+qo_indptr"
    warmup(kv_pages, heads, kv_scale=kv_scale, max_q_len=max_q_len, calls=calls, q_dtype=q_dtype)


class MixedMLAImpl(MLACommonImpl):
    can_return_lse_for_decode = True
    supports_dcp = True

    def __init__(self, **arguments: Any) -> None:
        for name in ("alibi_slopes", "sliding_window", "logits_soft_cap"):
            if arguments[name]:
                raise NotImplementedError(f"the {NAME} backend needs {name} to be None, got {arguments[name]}")
        if arguments["attn_type"] != AttentionType.DECODER:
            raise NotImplementedError(f"the {NAME} backend needs decoder attention, got {arguments['attn_type']}")
        super().__init__(**arguments)
        self.supports_quant_query_input = False  # rounding Q to FP8 would add a launch, and an error

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        """The output (tokens, heads, latent), and for context parallelism the LSE (tokens, heads)."""
        decode = attn_metadata.decode
        results = decode_paged(
            q,
            kv_c_and_k_pe_cache,
            decode.block_table,
            decode.seq_lens,
            sm_scale=self.scale,
            qo_indptr=decode.qo_indptr,
            kv_scale=layer._k_scale if kv_c_and_k_pe_cache.itemsize == 1 else None,
            causal=attn_metadata.causal,
            v_head_dim=self.kv_lora_rank,
            return_lse=self.need_to_return_lse_for_decode,
        )
        return results if self.need_to_return_lse_for_decode else (results, None)


class MixedMLABackend(MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "bfloat16", "float16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[MixedMLAImpl]:
        return MixedMLAImpl

    @staticmethod
    def get_builder_cls() -> type[MixedMLAMetadataBuilder]:
        return MixedMLAMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return _PREFERRED_PAGE_SIZE

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True
