"""Inputs with poison wherever a call must not look, and the float64 answer to them.

case = make_case([300, 0, 17], q_lens=2, kv_format="mxfp4", page_size=16, device="cuda")
assert_correct(case, *case.run(row))
"""

import math
from dataclasses import dataclass, replace

import torch

import mixed_mla

OUT_OF_BOUNDS_INTS = (-1, 2**31 - 1, -(2**31), 1 << 20)
UNWRITTEN = 12345.0  # what `Case.run` fills the output with beforehand


@dataclass
class Case:
    q: torch.Tensor
    kv: torch.Tensor
    kv_scale: torch.Tensor | None
    kv_format: str
    index: tuple[torch.Tensor, torch.Tensor]  # (qo_indptr, kv_indptr), or paged (block_table, kv_lens)
    sm_scale: float = 1 / 24

    @property
    def paged(self):
        return self.kv.ndim == 4

    @property
    def inputs(self):
        return [self.q, self.kv, *self.index] + ([] if self.kv_scale is None else [self.kv_scale])

    def call(self, **options):
        decode = mixed_mla.decode_paged if self.paged else mixed_mla.decode
        return decode(self.q, self.kv, *self.index, **{"kv_scale": self.kv_scale, "sm_scale": self.sm_scale, **options})

    def run(self, row=None, **options):
        """The output and LSE, from a call that must overwrite every element of its output."""
        out = self.q.new_full((*self.q.shape[:-1], 512), UNWRITTEN)
        return self.call(row=row, out=out, return_lse=True, **options)

    def with_index(self, first, second):
        tensors = (torch.as_tensor(values, dtype=torch.int32, device=self.q.device) for values in (first, second))
        return replace(self, index=tuple(tensors))

    def slots(self, sequence):
        """The cache slots of a sequence's tokens, or None if it is out of range."""
        if not self.paged:
            begin, end = self.index[1][sequence : sequence + 2].tolist()
            return list(range(begin, end)) if 0 <= begin <= end <= len(self.kv) else None
        pages, page_size = self.kv.shape[:2]
        table, length = self.index[0][sequence].tolist(), int(self.index[1][sequence])
        if not 0 <= length <= len(table) * page_size:
            return None
        if not all(0 <= page < pages for page in table[: -(-length // page_size)]):
            return None
        return [table[token // page_size] * page_size + token % page_size for token in range(length)]

    def competition_data(self):
        """The input of `custom_kernel`, holding this one cache and its mean lengths."""
        batch = len(self.index[0]) - 1
        config = {
            "batch_size": batch,
            "num_heads": self.q.size(1),
            "num_kv_heads": 1,
            "qk_head_dim": 576,
            "kv_lora_rank": 512,
            "qk_rope_head_dim": 64,
            "v_head_dim": 512,
            "q_seq_len": len(self.q) // max(batch, 1),
            "kv_seq_len": len(self.kv) // max(batch, 1),
            "sm_scale": self.sm_scale,
        }
        cache = self.kv if self.kv_scale is None else (self.kv, self.kv_scale)
        return self.q, {self.kv_format: cache}, *self.index, config


def make_case(
    kv_lens,
    q_lens=1,
    heads=16,
    kv_format="fp8",
    page_size=None,
    device="cpu",
    *,
    seed=0,
    q_gain=2.0,
    kv_gain=1.0,
    q_dtype=torch.bfloat16,
    kv_dtype=None,
    margin=3,
):
    """Normal values times the gains, with NaN in every dead slot and in the padding of MXFP4's scales.

    The ragged cache has `margin` dead slots at each end. The paged one has shuffled pages, `margin` dead ones, and
    wild ids in the unused entries of its table. `q_lens` is one length for all, or when ragged one for each.
    """
    generator = torch.Generator(device).manual_seed(seed)
    batch = len(kv_lens)
    if page_size is None:
        q_lens = [q_lens] * batch if isinstance(q_lens, int) else q_lens
        q_shape, kv_shape = (sum(q_lens),), (sum(kv_lens) + 2 * margin,)
        index = torch.tensor([0, *q_lens]).cumsum(0), torch.tensor([margin, *kv_lens]).cumsum(0)
    else:
        counts = [-(-length // page_size) for length in kv_lens]
        q_shape, kv_shape = (batch, q_lens), (sum(counts) + margin, page_size)
        shuffled = torch.randperm(kv_shape[0], generator=generator, device=device).cpu().split([*counts, margin])
        table = torch.tensor(OUT_OF_BOUNDS_INTS)[
            torch.arange(max(counts, default=0) + 2) % len(OUT_OF_BOUNDS_INTS)
        ].repeat(batch, 1)
        for entries, pages in zip(table, shuffled, strict=False):
            entries[: len(pages)] = pages
        index = table, torch.tensor(kv_lens)

    q = (torch.randn((*q_shape, heads, 576), generator=generator, device=device) * q_gain).to(q_dtype)
    values = (torch.randn((*kv_shape, 1, 576), generator=generator, device=device) * kv_gain).bfloat16()
    if kv_format == "bf16":
        kv, kv_scale = values.to(kv_dtype or torch.bfloat16), None
    elif kv_format == "fp8":
        kv, kv_scale = mixed_mla.quantize_fp8(values, kv_dtype)
    else:
        kv, kv_scale = mixed_mla.quantize_mxfp4(values)
        kv_scale.view(torch.uint8)[math.prod(kv_shape) :] = 255
        kv_scale.view(torch.uint8)[:, 18:] = 255
    case = Case(q, kv, kv_scale, kv_format, ()).with_index(*index)
    live = {slot for sequence in range(batch) for slot in case.slots(sequence)}
    poison(case, [slot for slot in range(math.prod(kv_shape)) if slot not in live])
    return case


def poison(case, slots, columns=slice(0, 576)):
    """Make these columns of these slots NaN. In MXFP4, that takes their whole blocks."""
    if case.kv_format == "mxfp4":
        case.kv_scale.view(torch.uint8)[slots, columns.start // 32 : -(-columns.stop // 32)] = 255
    elif case.kv_format == "fp8":
        nan = 0x80 if case.kv.dtype is torch.float8_e4m3fnuz else 0x7F
        case.kv.view(torch.uint8).view(-1, 576)[slots, columns] = nan
    else:
        case.kv.view(-1, 576)[slots, columns] = math.nan


def stored_keys(case, slots):
    """The float64 (len(slots), 576) values in these slots, decoded without the library."""
    slots = torch.tensor(slots, dtype=torch.int64, device=case.kv.device)
    page_size = case.kv.size(1)  # a ragged cache reads as pages of one token
    stored = case.kv.view(torch.uint8)[slots // page_size, slots % page_size].flatten(1)
    if case.kv_format != "mxfp4":
        return stored.view(case.kv.dtype).double() * (1 if case.kv_scale is None else case.kv_scale.item())
    codes = torch.stack([stored & 15, stored >> 4], -1).flatten(1).long()
    exponent, mantissa = (codes >> 1) & 3, (codes & 1).double()
    magnitudes = torch.where(exponent == 0, mantissa / 2, (1 + mantissa / 2) * (1 << exponent) / 2)
    scale_bytes = case.kv_scale.view(torch.uint8)[slots, :18].long()
    scales = ((scale_bytes - 127 + 1023) << 52).view(torch.float64).masked_fill(scale_bytes == 255, math.nan)
    return torch.where(codes >= 8, -magnitudes, magnitudes) * scales.repeat_interleave(32, 1)


def exact(case):
    """The float64 output and LSE, one query at a time."""
    q = case.q.double().flatten(0, -3)
    out = q.new_zeros((*q.shape[:2], 512))
    lse = q.new_full(q.shape[:2], -math.inf)
    starts = [i * case.q.size(1) for i in range(len(case.q) + 1)] if case.paged else case.index[0].tolist()
    furthest = 0
    for sequence, stated in enumerate(zip(starts, starts[1:], strict=False)):
        furthest = max(furthest, stated[0])
        begin, end = min(furthest, len(q)), min(max(furthest, stated[1]), len(q))
        slots = case.slots(sequence)
        if slots is None or (begin, end) != stated:
            out[begin:end] = lse[begin:end] = math.nan
        elif slots:
            keys = stored_keys(case, slots)
            for query in range(max(begin, end - len(keys)), end):
                seen = keys[: len(keys) - (end - 1 - query)]
                scores = q[query] @ seen.T * case.sm_scale
                out[query], lse[query] = scores.softmax(-1) @ seen[:, :512], scores.logsumexp(-1)
    return out.view(*case.q.shape[:-1], 512), lse.view(case.q.shape[:-1])


def assert_correct(case, out, lse=None, bound=0.005):
    """Compare with float64: within `bound` overall and twice that in each row, with NaN exactly where it belongs."""
    expected, expected_lse = exact(case)
    assert (out.shape, out.dtype) == (expected.shape, case.q.dtype)
    misplaced = (out.isnan() != expected.isnan()).any(-1).nonzero().tolist()
    assert not misplaced, f"NaN is wrongly present or absent in rows {misplaced[:8]}"
    expected = expected.nan_to_num()
    errors, sizes = (out.double().nan_to_num() - expected).norm(dim=-1), expected.norm(dim=-1)
    wrong = (errors > 2 * bound * sizes).nonzero().tolist()
    assert not wrong, f"{len(wrong)} rows, such as {wrong[:8]}, are off by up to {(errors / sizes).nan_to_num().max()}"
    assert errors.norm() <= bound * sizes.norm(), f"the relative error is {errors.norm() / sizes.norm()}"
    if lse is not None:
        assert lse.dtype is torch.float32
        torch.testing.assert_close(lse.double(), expected_lse, atol=2 * bound, rtol=bound / 50, equal_nan=True)


def same_bits(first, second):
    return torch.equal(first.contiguous().view(torch.uint8), second.contiguous().view(torch.uint8))
