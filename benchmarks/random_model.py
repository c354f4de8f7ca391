"""Small models with random weights and DeepSeek-V3's attention, for checks that need no download."""

from typing import Any

import torch
import transformers

VOCABULARY = 512
YARN = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 40.0,
    "original_max_position_embeddings": 4096,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}


def random_model(
    model_type: str = "deepseek_v3", layers: int = 2, heads: int = 16, q_gain: float = 1, **changes: Any
) -> Any:
    """In float32. DeepSeek-V3's scores then have a standard deviation of 0.6 times `q_gain`."""
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 256,
        "intermediate_size": 256,
        "num_hidden_layers": layers,
        "first_k_dense_replace": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "q_lora_rank": 96,
        "initializer_range": 0.04,
        "max_position_embeddings": 163840,
        "rope_parameters": dict(YARN),
        "pad_token_id": 0,
        "eos_token_id": None,
    }
    config = transformers.AutoConfig.for_model(model_type, **settings | changes)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = getattr(transformers, type(config).__name__.replace("Config", "ForCausalLM"))(config).eval()
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "q_b_proj.weight")):
            weight.data *= q_gain
    return model
