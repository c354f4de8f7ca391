"""Inputs with poison wherever a call must not look, and the float64 answer to them.

case = make_case([300, 0, 17], q_lens=2, kv_format="mxfp4", page_size=16, device="cuda")
assert_correct(case, *case.run(row))
"""

import contextlib
import math
from dataclasses import dataclass, replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mixed_mla
from mixed_mla.api.quantize import quantize_without_kernels
from mixed_mla.device import describe_device
from mixed_mla.formats.fp8 import native_fp8_dtype
from mixed_mla.problem import Widths

LAYOUTS = ("ragged", "paged", "page_list", "topk")
OUT_OF_BOUNDS_INTS = (-1, 2**31 - 1, -(2**31), 1 << 20)
UNWRITTEN = 12345.0  # what `Case.run` fills the output with beforehand


@dataclass
class Case:
    q: torch.Tensor
    kv: torch.Tensor  # (slots, 1, width) when ragged, or else (pages, page_size, 1, width)
    kv_scale: torch.Tensor | float | None
    kv_format: str
    # ragged and page_list: (qo_indptr, kv_indptr). paged: (block_table, kv_lens). topk: (indices, topk_lens or None)
    index: tuple
    sm_scale: float = 1 / 24
    layout: str = "ragged"
    widths: Widths = Widths()
    q_rope: torch.Tensor | None = None
    q_scale: torch.Tensor | float | None = None
    kv_rope: torch.Tensor | None = None
    qo_indptr: torch.Tensor | None = None  # paged, with ragged queries
    kv_indices: torch.Tensor | None = None  # page_list
    kv_lens: torch.Tensor | None = None  # page_list
    sinks: torch.Tensor | None = None
    causal: bool = True

    @property
    def paged(self):
        return self.layout == "paged"

    @property
    def out_dtype(self):
        return torch.bfloat16 if self.q.itemsize == 1 else self.q.dtype

    @property
    def inputs(self):
        values = self.q, self.kv, *self.index, self.kv_scale, *vars(self).values()
        return list({id(value): value for value in values if torch.is_tensor(value)}.values())

    @property
    def function(self):
        return {"paged": mixed_mla.decode_paged, "topk": mixed_mla.decode_sparse}.get(self.layout, mixed_mla.decode)

    @property
    def arguments(self):
        """Of `function`, by name."""
        kv_name, *index_names = {
            "paged": ("kv_pages", "block_table", "kv_lens"),
            "topk": ("kv_pages", "indices", "topk_lens"),
        }.get(self.layout, ("kv", "qo_indptr", "kv_indptr"))
        optional = "kv_scale", "q_scale", "qo_indptr", "kv_indices", "kv_lens", "sinks"
        return {
            "q": self.q if self.q_rope is None else (self.q, self.q_rope),
            kv_name: self.kv if self.kv_rope is None else (self.kv, self.kv_rope),
            **dict(zip(index_names, self.index, strict=True)),
            **{name: getattr(self, name) for name in optional if getattr(self, name) is not None},
            **({} if self.causal or self.layout == "topk" else {"causal": False}),
            "sm_scale": self.sm_scale,
        }

    def call(self, **options):
        return self.function(**{**self.arguments, **options})

    def run(self, row=None, **options):
        """The output and LSE, from a call that must overwrite every element of its output."""
        out = self.q.new_full((*self.q.shape[:-1], self.widths.latent), UNWRITTEN, dtype=self.out_dtype)
        return self.call(row=row, out=out, return_lse=True, **options)

    def with_index(self, first, second):
        """With other values for `index`, in the same dtype."""
        options = {"dtype": self.index[0].dtype, "device": self.q.device}
        return replace(self, index=tuple(x if x is None else torch.as_tensor(x, **options) for x in (first, second)))

    def query_offsets(self):
        """As the call states them. In the top-k layout, each query token is a sequence."""
        total_q = self.q.shape[:-2].numel()
        if self.layout == "topk":
            return list(range(total_q + 1))
        qo_indptr = self.qo_indptr if self.paged else self.index[0]
        batch = len(self.index[1]) - (not self.paged)
        return [i * total_q // max(batch, 1) for i in range(batch + 1)] if qo_indptr is None else qo_indptr.tolist()

    def slots(self, sequence):
        """The cache slots of a sequence's tokens, or None if it is out of range."""
        pages, page_size = self.kv.shape[:2]
        if self.layout == "topk":
            listed = self.index[0].flatten(0, -2)[sequence].tolist()
            length = len(listed) if self.index[1] is None else int(self.index[1].flatten()[sequence])
            slots = [slot for slot in listed[:length] if slot != -1]
            return (
                slots if 0 <= length <= len(listed) and all(0 <= slot < pages * page_size for slot in slots) else None
            )
        if self.paged:
            table, length = self.index[0][sequence].tolist(), int(self.index[1][sequence])
        else:
            begin, end = self.index[1][sequence : sequence + 2].tolist()
            if not 0 <= begin <= end <= len(self.kv if self.layout == "ragged" else self.kv_indices):
                return None
            if self.layout == "ragged":
                return list(range(begin, end))
            table = self.kv_indices[begin:end].tolist()
            length = len(table) if self.kv_lens is None else int(self.kv_lens[sequence])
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
            "qk_head_dim": self.widths.columns,
            "kv_lora_rank": self.widths.latent,
            "qk_rope_head_dim": self.widths.rope,
            "v_head_dim": self.widths.latent,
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
    layout=None,
    widths=(512, 64),
    seed=0,
    q_gain=2.0,
    kv_gain=1.0,
    rope_gain=1.0,
    q_dtype=torch.bfloat16,
    kv_dtype=None,
    index_dtype=torch.int32,
    q_pair=False,
    kv_pair=False,
    float_scales=False,
    causal=True,
    sinks=False,
    topk_lens=False,
    page_padding=0,
    margin=3,
):
    """Normal values times the gains, with NaN in every dead slot and in all padding.

    layout: by default ragged, or paged if `page_size` is given. The other two default to pages of one token.
    q_lens: one length for all, or (but for top-k) one for each sequence, which on pages brings a qo_indptr.
    kv_lens: for top-k, the tokens in the list of each of that sequence's queries. Each list has its own, with a repeat
        and with -1 among them. `topk_lens` puts out-of-range slots after them.
    margin: dead slots at each end of a ragged cache, or dead pages among the shuffled ones. Unused entries of a table
        or page list are out of range; a page list has `margin` at each end and, with kv_lens, one after each sequence.
    q_dtype: float8_e4m3fn brings a q_scale. `float_scales` gives that and an FP8 cache's as Python numbers.
    q_pair, kv_pair: rope columns in a tensor of their own. Q's latent columns are then stored heads first.
    page_padding: bytes after each page.
    """
    generator = torch.Generator(device).manual_seed(seed)
    layout, widths = layout or ("paged" if page_size else "ragged"), Widths(*widths)

    def shuffled(count):
        return torch.randperm(count, generator=generator, device=device).cpu()

    def normal(*size):
        return torch.randn(size, generator=generator, device=device)

    q_shape, kv_shape, index, named = _make_index(layout, kv_lens, q_lens, page_size or 1, margin, topk_lens, shuffled)
    index = tuple(x if x is None else x.to(device, index_dtype) for x in index)
    fields = {name: x.to(device, index_dtype) for name, x in named.items()}

    q = normal(*q_shape, heads, widths.columns) * q_gain
    q, q_scale = quantize_without_kernels(q, "fp8", q_dtype) if q_dtype.itemsize == 1 else (q.to(q_dtype), None)
    values = normal(*kv_shape, 1, widths.columns) * kv_gain
    values[..., widths.latent :] *= rope_gain
    kv, kv_scale = _quantize(values.bfloat16(), kv_format, kv_dtype)
    if float_scales:
        q_scale, kv_scale = (x.item() if x is not None and x.ndim == 1 else x for x in (q_scale, kv_scale))
    if q_pair:
        fields["q_rope"] = q[..., widths.latent :]
        q = q[..., : widths.latent].transpose(0, -2).contiguous().transpose(0, -2)
    if kv_pair:
        kv, fields["kv_rope"] = (_with_page_padding(part, page_padding) for part in kv.split(widths, -1))
    elif page_padding:
        kv = _with_page_padding(kv, page_padding)
    if sinks:
        fields["sinks"] = normal(heads) * 3 + 5  # about as large as an LSE
    case = Case(q, kv, kv_scale, kv_format, index, layout=layout, widths=widths, q_scale=q_scale, **fields)
    case.causal = causal
    live = {slot for sequence in range(len(case.query_offsets()) - 1) for slot in case.slots(sequence)}
    poison(case, [slot for slot in range(math.prod(kv_shape)) if slot not in live])
    return case


def _out_of_bounds(count):
    return torch.tensor(OUT_OF_BOUNDS_INTS)[torch.arange(count) % len(OUT_OF_BOUNDS_INTS)]


def _offsets(first, lengths):
    return torch.tensor([first, *lengths]).cumsum(0)


def _make_index(layout, kv_lens, q_lens, page_size, margin, topk_lens, shuffled):
    """The leading axes of Q and of the cache, `Case.index`, and the other index tensors by name."""
    batch, is_uniform = len(kv_lens), isinstance(q_lens, int)
    qo_indptr = _offsets(0, [q_lens] * batch if is_uniform else q_lens)
    flat_q = (int(qo_indptr[-1]),)
    if layout == "ragged":
        return flat_q, (sum(kv_lens) + 2 * margin,), (qo_indptr, _offsets(margin, kv_lens)), {}
    counts = [-(-length // page_size) for length in kv_lens]
    kv_shape, lengths = (sum(counts) + margin, page_size), torch.tensor(kv_lens, dtype=torch.int64)
    if layout == "topk":
        k = max(kv_lens, default=0) + margin
        indices = torch.full((batch, q_lens, k + 5 * topk_lens), -1)
        lens = (lengths + margin)[:, None].repeat(1, q_lens)
        for entries, length in zip(indices.flatten(0, 1), lengths.repeat_interleave(q_lens).tolist(), strict=True):
            slots = shuffled(math.prod(kv_shape))[:length]
            slots[1:][-1:] = slots[:1][: length - 1]
            span = length + margin if topk_lens else k
            entries[shuffled(span)[:length]] = slots
            entries[span:] = _out_of_bounds(len(entries) - span + 1)[1:]
        q_shape = flat_q if q_lens == 1 else (batch, q_lens)
        return (
            q_shape,
            kv_shape,
            (indices.view(*q_shape, indices.size(-1)), lens.view(q_shape) if topk_lens else None),
            {},
        )
    pages = shuffled(kv_shape[0]).split([*counts, margin])[:-1]
    if layout == "page_list":
        spare = int(page_size > 1 and margin > 0)
        lists = [torch.cat([ids, _out_of_bounds(spare)]) for ids in pages]
        named = {"kv_indices": torch.cat([_out_of_bounds(margin), *lists, _out_of_bounds(margin)])}
        named |= {"kv_lens": lengths} if page_size > 1 else {}
        return flat_q, kv_shape, (qo_indptr, _offsets(margin, map(len, lists))), named
    table = _out_of_bounds(max(counts, default=0) + 2).repeat(batch, 1)
    for entries, ids in zip(table, pages, strict=True):
        entries[: len(ids)] = ids
    if is_uniform:
        return (batch, q_lens), kv_shape, (table, lengths), {}
    return flat_q, kv_shape, (table, lengths), {"qo_indptr": qo_indptr}


def _quantize(values, kv_format, dtype):
    """`dtype` may also be a format's other spelling, such as uint8."""
    if kv_format == "bf16":
        return values.to(dtype or torch.bfloat16), None
    if kv_format == "fp8":
        kv, scale = quantize_without_kernels(values, kv_format, None if dtype is torch.uint8 else dtype)
    elif kv_format == "fp8_ds_mla":
        kv, scale = quantize_without_kernels(values, kv_format)[0], None
    else:
        kv, scale = quantize_without_kernels(values, kv_format)
        scale.view(torch.uint8)[values.shape[:-1].numel() :] = 255
        scale.view(torch.uint8)[:, values.size(-1) // 32 :] = 255
    return kv.view(dtype or kv.dtype), scale


def _with_page_padding(kv, padding):
    if kv.size(-1) == 0:
        return kv
    stored = kv.contiguous().view(torch.uint8)
    page_bytes = stored.shape[1:].numel()
    room = stored.new_full((len(kv), page_bytes + padding), 0xFF)
    return room[:, :page_bytes].unflatten(1, stored.shape[1:]).copy_(stored).view(kv.dtype)


def _by_slot(kv, slots):
    """A cache's bytes, and the index that picks these slots from them. A ragged one reads as pages of one token."""
    slots = torch.as_tensor(slots, dtype=torch.int64, device=kv.device)
    stored = kv.view(torch.uint8)
    return stored.squeeze(2) if kv.ndim == 4 else stored, (slots // kv.size(1), slots % kv.size(1))


def _fp8_dtype(case):
    """Of FP8 held as uint8."""
    return native_fp8_dtype(describe_device(case.kv.device).arch)


def poison(case, slots, columns=None):
    """Make a slice of columns of these slots NaN, by default all. In MXFP4, that takes their whole blocks."""
    start, stop = (0, case.widths.columns) if columns is None else (columns.start, columns.stop)
    if case.kv_format == "mxfp4":
        case.kv_scale.view(torch.uint8)[slots, start // 32 : -(-stop // 32)] = 255
        return
    dtype = _fp8_dtype(case) if case.kv.dtype is torch.uint8 and case.kv_format == "fp8" else case.kv.dtype
    nan = 0x80 if dtype is torch.float8_e4m3fnuz else 0xFF
    latent, size = case.widths.latent, case.kv.itemsize
    rope_start, rope_stop = max(start - latent, 0), max(stop - latent, 0)
    stored, where = _by_slot(case.kv, slots)
    if case.kv_format == "fp8_ds_mla":
        stored[(*where, slice(start, 528 if columns is None else min(stop, 512)))] = nan
        stored[(*where, slice(528 + 2 * rope_start, 528 + 2 * rope_stop))] = nan
        return
    stored[(*where, slice(start * size, stop * size))] = nan
    if case.kv_rope is not None and case.widths.rope:
        _by_slot(case.kv_rope, slots)[0][(*where, slice(rope_start * size, rope_stop * size))] = nan


def stored_keys(case, slots):
    """The float64 (len(slots), columns) values in these slots, decoded without the library."""
    slots = list(slots)
    parts = [case.kv] if case.kv_rope is None or not case.widths.rope else [case.kv, case.kv_rope]
    stored = torch.cat([rows[where] for rows, where in (_by_slot(part, slots) for part in parts)], 1)
    if case.kv_format == "fp8_ds_mla":
        latent, scales, rope = (part.contiguous() for part in stored.split([512, 16, 128], 1))
        scales = scales.view(torch.float32).double().repeat_interleave(128, 1)
        return torch.cat([latent.view(torch.float8_e4m3fn).double() * scales, rope.view(torch.bfloat16).double()], 1)
    if case.kv_format != "mxfp4":
        dtype = _fp8_dtype(case) if case.kv.dtype is torch.uint8 else case.kv.dtype
        return stored.view(dtype).double() * (1 if case.kv_scale is None else float(case.kv_scale))
    codes = torch.stack([stored & 15, stored >> 4], -1).flatten(1).long()
    exponent, mantissa = (codes >> 1) & 3, (codes & 1).double()
    magnitudes = torch.where(exponent == 0, mantissa / 2, (1 + mantissa / 2) * (1 << exponent) / 2)
    scale_bytes = case.kv_scale.view(torch.uint8)[slots, : case.widths.columns // 32].long()
    scales = ((scale_bytes - 127 + 1023) << 52).view(torch.float64).masked_fill(scale_bytes == 255, math.nan)
    return torch.where(codes >= 8, -magnitudes, magnitudes) * scales.repeat_interleave(32, 1)


def exact(case):
    """The float64 output and LSE, one query at a time."""
    q = torch.cat([part.double() for part in (case.q, case.q_rope) if part is not None], -1).flatten(0, -3)
    scale, latent = case.sm_scale * (1 if case.q_scale is None else float(case.q_scale)), case.widths.latent
    out = q.new_zeros((*q.shape[:2], latent))
    lse = q.new_full(q.shape[:2], -math.inf)
    starts, furthest = case.query_offsets(), 0
    for sequence, stated in enumerate(zip(starts, starts[1:], strict=False)):
        furthest = max(furthest, stated[0])
        begin, end = min(furthest, len(q)), min(max(furthest, stated[1]), len(q))
        slots = case.slots(sequence)
        if slots is None or (begin, end) != stated:
            out[begin:end] = lse[begin:end] = math.nan
        elif slots:
            keys = stored_keys(case, slots)
            for query in range(max(begin, end - len(keys)) if case.causal else begin, end):
                seen = keys[: len(keys) - (end - 1 - query)] if case.causal else keys
                scores = q[query] @ seen.T * scale
                out[query], lse[query] = scores.softmax(-1) @ seen[:, :latent], scores.logsumexp(-1)
                if case.sinks is not None:
                    out[query] /= 1 + (case.sinks.double() - lse[query]).exp()[:, None]
    return out.view(*case.q.shape[:-1], latent), lse.view(case.q.shape[:-1])


def assert_correct(case, out, lse=None, bound=0.005):
    """Compare with float64: within `bound` overall and twice that in each row, with NaN exactly where it belongs."""
    expected, expected_lse = exact(case)
    assert (out.shape, out.dtype) == (expected.shape, case.out_dtype)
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


@contextlib.contextmanager
def recorded_operators():
    """The names of the torch operators that run within the block."""
    names = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            names.add(op.overloadpacket.__name__)
            return op(*args, **(kwargs or {}))

    with Recorder():
        yield names
