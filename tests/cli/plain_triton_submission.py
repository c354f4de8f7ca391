"""A submission as an entrant would write it: split-KV attention in plain Triton, sure that it has a GPU."""

import torch
import triton
import triton.language as tl

from task import input_t, output_t

SPLITS = 4
LSES = torch.empty(256 * SPLITS * 16, device="cuda")


@triton.jit
def attend(q, kv, kv_scale, kv_indptr, partials, lses, sm_scale, SPLITS: tl.constexpr, TILE: tl.constexpr):
    sequence, split = tl.program_id(0), tl.program_id(1)
    heads, latent, rope = tl.arange(0, 16), tl.arange(0, 512), 512 + tl.arange(0, 64)
    first, last = tl.load(kv_indptr + sequence), tl.load(kv_indptr + sequence + 1)
    begin, end = first + (last - first) * split // SPLITS, first + (last - first) * (split + 1) // SPLITS
    queries = q + (sequence * 16 + heads[:, None]) * 576
    q_latent, q_rope, scale = tl.load(queries + latent), tl.load(queries + rope), tl.load(kv_scale)
    row_max, row_sum = tl.full((16,), -float("inf"), tl.float32), tl.zeros((16,), tl.float32)
    acc = tl.zeros((16, 512), tl.float32)
    for start in range(begin, end, TILE):
        tokens = start + tl.arange(0, TILE)
        live = tokens < end
        values = tl.load(kv + tokens[:, None] * 576 + latent, live[:, None], 0.0).to(tl.bfloat16)
        ropes = tl.load(kv + tokens[:, None] * 576 + rope, live[:, None], 0.0).to(tl.bfloat16)
        scores = (tl.dot(q_latent, values.T) + tl.dot(q_rope, ropes.T)) * (sm_scale * scale)
        scores = tl.where(live, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        alpha, p = tl.exp(row_max - new_max), tl.exp(scores - new_max[:, None])
        acc = tl.dot(p.to(tl.bfloat16), values, acc * alpha[:, None])
        row_max, row_sum = new_max, row_sum * alpha + tl.sum(p, 1)
    rows = (sequence * SPLITS + split) * 16 + heads
    tl.store(partials + rows[:, None] * 512 + latent, acc * scale / row_sum[:, None])
    tl.store(lses + rows, row_max + tl.log(row_sum))


@triton.jit
def combine(partials, lses, out, SPLITS: tl.constexpr):
    sequence, head = tl.program_id(0), tl.program_id(1)
    rows, latent = (sequence * SPLITS + tl.arange(0, SPLITS)) * 16 + head, tl.arange(0, 512)
    lse = tl.load(lses + rows)
    weights = tl.exp(lse - tl.max(lse))
    mean = tl.sum(tl.load(partials + rows[:, None] * 512 + latent) * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + (sequence * 16 + head) * 512 + latent, mean)


def custom_kernel(data: input_t) -> output_t:
    q, kv_data, _, kv_indptr, config = data
    assert q.is_cuda
    batch = config["batch_size"]
    partials = torch.empty(batch, SPLITS, 16, 512, device="cuda")
    out = torch.empty(batch, 16, 512, dtype=torch.bfloat16).cuda()
    attend[batch, SPLITS](q, *kv_data["fp8"], kv_indptr, partials, LSES, config["sm_scale"], SPLITS, TILE=32)
    combine[batch, 16](partials, LSES, out, SPLITS)
    torch.cuda.synchronize()
    return out
