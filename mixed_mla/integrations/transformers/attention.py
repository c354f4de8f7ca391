"""The attention implementation that transformers calls, and the hooks that bring it the latent and the cache.

The model's own forward still makes the queries and the latent, and applies rope. Only two of its steps are put off
until the attention function: updating the cache, and expanding the latent to each head's keys and values.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, Cache, PreTrainedModel
from transformers.cache_utils import DynamicLayer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from mixed_mla.api.cache import checked_format
from mixed_mla.api.checks import HALF_DTYPES
from mixed_mla.api.decode import decode_paged
from mixed_mla.integrations.transformers.cache import PagedLayer
from mixed_mla.integrations.transformers.step import Step

NAME = "mixed_mla"
MODEL_TYPES = ("deepseek_v2", "deepseek_v3", "glm4_moe_lite", "minicpm3", "mistral4")


def enable(model: PreTrainedModel, kv_format: str = "bf16") -> None:
    """Have `model` keep a paged cache in `kv_format`, and attend to it through `decode_paged`.

    A pass with nothing cached, such as the prompt's, still runs torch's attention. Calling this again changes the
    format of later caches, and `model.set_attn_implementation("sdpa")` undoes it.
    """
    if not isinstance(model, PreTrainedModel) or model.config.model_type not in MODEL_TYPES:
        raise TypeError(f"model must be a transformers model of a type in {MODEL_TYPES}, got {type(model).__name__}")
    modules: list[Any] = [module for module in model.modules() if hasattr(module, "kv_b_proj")]
    if not all(hasattr(module, "expand_kv") for module in modules):
        raise TypeError("model must come from transformers 5.17 or later, and not from a checkpoint's own code")
    for module in modules:
        checked_format(kv_format, (module.kv_lora_rank, module.qk_rope_head_dim), None)
    model.set_attn_implementation(NAME)
    for module in modules:
        if not hasattr(module, "kv_format"):
            module.expand_kv = functools.partial(_put_off_expanding, module)
            module.register_forward_pre_hook(_put_off_caching, with_kwargs=True)
        module.kv_format = kv_format


def _put_off_expanding(module: Any, latent: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
    return (latent, rope) if module.config._attn_implementation == NAME else _expand(module, latent, rope)


def _expand(module: Any, latent: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
    return type(module).expand_kv(module, latent, rope)


def _put_off_caching(module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Hides the cache from the module, which passes on any keyword that it does not know."""
    name = next((name for name, value in kwargs.items() if isinstance(value, Cache)), None)  # it differs by release
    if name is None or module.config._attn_implementation != NAME:
        return args, kwargs
    return args, kwargs | {name: None, "paged_layer": _paged_layer(kwargs[name], module)}


def _paged_layer(cache: Any, module: Any) -> PagedLayer:
    while cache.layer_class_to_replicate and len(cache.layers) <= module.layer_idx:
        cache.layers.append(cache.layer_class_to_replicate())
    layer = cache.layers[module.layer_idx]
    if isinstance(layer, PagedLayer):
        return layer
    if type(layer) is not DynamicLayer or cache.offloading or layer.get_seq_length():
        kind = f"{'an offloading' if cache.offloading else 'a'} {type(cache).__name__}"
        got = f"{kind} of {layer.get_seq_length()} tokens"
        raise ValueError(f"the cache must be an empty DynamicCache, or one that an enabled model filled, got {got}")
    cache.layers[module.layer_idx] = PagedLayer(module.kv_format)
    return cache.layers[module.layer_idx]


def _attention(
    module: Any, q: Tensor, key: Tensor, value: Tensor, step: Any, paged_layer: PagedLayer | None = None, **options: Any
) -> tuple[Tensor, None]:
    """`q` is (batch, heads, q_len, nope + rope). In an enabled module, `key` is the latent and `value` the rope."""
    if paged_layer is not None:
        if not isinstance(step, Step):
            raise ValueError("with a paged cache attention_mask must be (batch, tokens), got one for each query")
        has_past = paged_layer.get_seq_length() > 0
        if has_past and module.training and q.requires_grad:
            raise RuntimeError("attention to a paged cache has no backward pass: use model.eval() or torch.no_grad()")
        paged_layer.store(_as_half(key.detach()), _as_half(value.detach()), step)
        if has_past:
            return _decode(module, q.detach(), paged_layer, step, options["scaling"]), None
    if hasattr(module, "kv_format"):  # a model that only shares an enabled one's config has expanded them already
        key, value = _expand(module, key, value)
    return sdpa_attention_forward(module, q, key, value, step.sdpa_mask if isinstance(step, Step) else step, **options)


def _as_half(floats: Tensor) -> Tensor:
    return floats if floats.dtype in HALF_DTYPES else floats.bfloat16()


@torch.no_grad()
def _absorbed_weights(module: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """(heads, nope, latent) and (heads, latent, value). Expanding the identity finds them in quantised layers too."""
    identity = torch.eye(module.kv_lora_rank, dtype=like.dtype, device=like.device)[None, None]
    keys, values = _expand(module, identity, identity.new_zeros(1, 1, module.kv_lora_rank, module.qk_rope_head_dim))
    return keys[0, ..., : module.qk_nope_head_dim].mT.contiguous(), values[0].contiguous()


def _decode(module: Any, q: Tensor, layer: PagedLayer, step: Step, sm_scale: float) -> Tensor:
    """Returns (batch, q_len, heads, value), with zeros for padding."""
    if layer.absorbed is None:
        layer.absorbed = _absorbed_weights(module, q)
    to_latent, to_values = layer.absorbed
    q_nope, q_rope = q.transpose(1, 2).split([module.qk_nope_head_dim, module.qk_rope_head_dim], -1)
    q_latent, q_rope = _as_half(torch.einsum("bqhn,hnl->bqhl", q_nope, to_latent)), _as_half(q_rope)
    _, block_table, kv_lens, query_rows, qo_indptr = step.indices(q.device)

    def attend(q_latent: Tensor, q_rope: Tensor) -> Tensor:
        options: dict[str, Any] = {"sm_scale": sm_scale, "kv_scale": layer.kv_scale, "qo_indptr": qo_indptr}
        return decode_paged((q_latent, q_rope), layer.kv_pages, block_table, kv_lens, **options)

    if query_rows is None:
        out = attend(q_latent, q_rope)
    else:
        out = q_latent.new_zeros(q_latent.shape)
        out.flatten(0, 1)[query_rows] = attend(q_latent.flatten(0, 1)[query_rows], q_rope.flatten(0, 1)[query_rows])
    return torch.einsum("bqhl,hlv->bqhv", out.to(q.dtype), to_values)


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, Step)
