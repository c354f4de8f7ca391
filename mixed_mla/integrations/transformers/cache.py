"""One layer of a transformers cache, held in pages of any format."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from mixed_mla.api.cache import allocate_cache, append
from mixed_mla.formats.registry import CACHE_FORMATS
from mixed_mla.integrations.transformers.step import PAGE_SIZE, Step

# An FP8 cache's scale is fixed by the prompt, and later values up to this many times its largest still fit.
_FP8_HEADROOM = 16


class PagedLayer(CacheLayerMixin):
    """Stands in for a DynamicLayer. Its length counts padding, as that one's does."""

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    kv_pages: Tensor  # these exist once it holds tokens
    kv_scale: Tensor | None

    def __init__(self, kv_format: str) -> None:
        super().__init__()
        self.cache_format = CACHE_FORMATS[kv_format]
        self.reset()

    def reset(self) -> None:
        self.is_token = torch.ones(0, 0, dtype=torch.bool, device="cpu")  # the attention mask so far
        self.is_initialized = False
        self.absorbed: tuple[Tensor, Tensor] | None = None  # kept here so that each generation sees today's weights

    def store(self, latent: Tensor, rope: Tensor, step: Step) -> None:
        """Append a pass's tokens, each (batch, 1, q_len, columns)."""
        past = self.get_seq_length()
        if past and not torch.equal(step.is_token[:, :past], self.is_token):
            raise ValueError(
                f"attention_mask must begin with the {tuple(self.is_token.shape)} mask of the cached tokens, since "
                f"padding is not stored, got another of {tuple(step.is_token.shape)}"
            )
        slots, block_table, *_ = step.indices(latent.device)
        batch, needed = block_table.shape
        if not past:
            self._start(latent, rope, batch * (needed + 1))
        elif needed > len(self.kv_pages) // batch:
            self._reallocate(needed + needed // 4, slice(None))
        append(latent[:, 0], rope[:, 0], self.kv_pages, slots, kv_scale=self.kv_scale)
        self.is_token = step.is_token

    def _start(self, latent: Tensor, rope: Tensor, pages: int) -> None:
        self.widths, self.is_initialized = (latent.shape[-1], rope.shape[-1]), True
        dtype = latent.dtype if latent.dtype in self.cache_format.dtypes else None
        self.kv_pages, self.kv_scale = self._allocate(pages, latent.device, dtype)
        if self.cache_format.has_tensor_scale:
            peak = torch.cat([latent, rope], -1).abs().nan_to_num(0, 0).max().float()
            self.kv_scale = peak.where(peak > 0, 1) * (_FP8_HEADROOM / torch.finfo(self.kv_pages.dtype).max)

    def _allocate(self, pages: int, device: torch.device, dtype: torch.dtype | None) -> tuple[Tensor, Tensor | None]:
        kv, scale = allocate_cache(pages, PAGE_SIZE, self.cache_format.name, device, widths=self.widths, dtype=dtype)
        return kv, scale[: pages * PAGE_SIZE] if scale is not None and self.cache_format.scale_block else scale

    def _reallocate(self, pages_each: int, sequences: Tensor | slice) -> None:
        """Move these sequences, in this order, to a cache with that many pages for each."""
        old_batch, old_pages_each = len(self.is_token), len(self.kv_pages) // len(self.is_token)
        is_token = self.is_token[sequences]
        kv, scale = self._allocate(pages_each * len(is_token), self.kv_pages.device, self.kv_pages.dtype)
        moves = [(self.kv_pages, kv)]
        if scale is not None and self.kv_scale is not None and self.cache_format.scale_block:
            moves.append((self.kv_scale, scale))
            self.kv_scale = scale
        for old, new in moves:
            kept = old.view(torch.uint8).view(old_pages_each, old_batch, -1)[:, sequences]
            new.view(torch.uint8).view(pages_each, *kept.shape[1:])[:old_pages_each] = kept
        self.kv_pages, self.is_token = kv, is_token

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.get_seq_length():
            self._reallocate(len(self.kv_pages) // len(self.is_token), torch.as_tensor(indices, device="cpu"))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.is_token)).repeat_interleave(repeats))

    def crop(self, tokens_to_remove: int) -> None:
        """A negative count is removed. A positive one is kept, as in earlier releases of transformers."""
        self.is_token = self.is_token[:, : tokens_to_remove or None]

    def get_seq_length(self) -> int:
        return self.is_token.shape[1]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def update(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError("this cache is paged, so only a model on which mixed_mla's enable() is in effect can use it")

    lazy_initialization = update
