"""The types of the `amd-mixed-mla` problem. The runner brings its own copy of this file."""

from typing import Any, TypedDict

import torch

# (q, kv_data, qo_indptr, kv_indptr, config)
#   q                  bf16 (total_q, heads, 576)
#   kv_data["bf16"]    bf16 (total_kv, 1, 576): all 576 columns are the key, and the first 512 are the value
#   kv_data["fp8"]     FP8 (total_kv, 1, 576), and one float32 scale
#   kv_data["mxfp4"]   E2M1 pairs (total_kv, 1, 288), and E8M0 scales padded to 24 columns and a multiple of 256 rows
#   *_indptr           int32 (batch + 1,): where each sequence's rows begin and end
input_t = tuple[torch.Tensor, dict[str, Any], torch.Tensor, torch.Tensor, dict[str, Any]]

output_t = torch.Tensor  # bf16 (total_q, heads, 512)


class TestSpec(TypedDict):
    batchsize: int
    qseqlen: int
    kvseqlen: int
    seed: int
