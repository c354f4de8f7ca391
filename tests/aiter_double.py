"""A strict stand-in for aiter's MLA decode, in plain torch.

It has the signatures of the leaderboard's aiter ("pinned") or of a later one ("newest"), refuses what the real one
refuses or silently gets wrong, and computes from the plan that it is handed, so a stale plan gives wrong numbers.

To run `submission.py` or a bundle against it on CPU tensors, with TRITON_INTERPRET=1 set before either is loaded:

    double = install("pinned")
    pretend_mi355x(bundle)          # or pretend_mi355x() for the library
    bundle.custom_kernel(data)
    double.launches                 # ["stage1", "reduce"], for one
"""

import importlib
import inspect
import math
import sys
import types

import torch

CUS = 4  # of the pretended GPU: few, since Triton's interpreter runs one program at a time

_DECODE = """q, kv_buffer, o, qo_indptr, kv_indptr, kv_indices, kv_last_page_lens, max_seqlen_q, page_size=1,
    nhead_kv=1, sm_scale=None, logit_cap=0.0, num_kv_splits=None, num_kv_splits_indptr=None, work_meta_data=None,
    work_indptr=None, work_info_set=None, reduce_indptr=None, reduce_final_map=None, reduce_partial_map=None,
    q_scale=None, kv_scale=None, intra_batch_mode=False, return_logits=False, return_lse=False"""
_SIZES = """batch_size, max_seqlen_qo, num_head_qo, q_dtype, kv_dtype, is_sparse, fast_mode=True, num_kv_splits=32,
    intra_batch_mode=False"""
_PLAN = """seqlens_qo_indptr, seqlens_kv_indptr, kv_last_page_lens, num_heads_per_head_k, num_heads_k, is_causal,
    work_metadata_ptrs, work_info_set, work_indptr, reduce_indptr, reduce_final_map, reduce_partial_map, page_size=1,
    kv_granularity=16, max_seqlen_qo=-1, uni_seqlen_qo=-1, fast_mode=True, topk=-1, max_split_per_batch=-1,
    intra_batch_mode=False"""
_STAGE1 = """Q, KV, qo_indptr, kv_indptr, kv_page_indices, kv_last_page_lens, num_kv_splits_indptr, work_meta_data,
    work_indptr, work_info_set, max_seqlen_q, page_size, nhead_kv, softmax_scale, splitData, splitLse, output"""
_REDUCE = "partial_output, partial_lse, reduce_indptr, reduce_final_map, reduce_partial_map, max_seqlen_q"
_PARALLEL = "g_kv_indptr=None, cp_world_size=1, cp_rank=0"
SIGNATURES = {
    "pinned": {
        "mla_decode_fwd": _DECODE,
        "get_mla_metadata_info_v1": _SIZES,
        "get_mla_metadata_v1": f"{_PLAN}, dtype_q=None, dtype_kv=None",
        "mla_decode_stage1_asm_fwd": f"{_STAGE1}, q_scale=None, kv_scale=None",
        "mla_reduce_v1": f"{_REDUCE}, final_output, final_lse=None",
    },
    "newest": {
        "mla_decode_fwd": f"{_DECODE}, {_PARALLEL}, causal=True",
        "get_mla_metadata_info_v1": f"{_SIZES}, max_split_per_batch=-1",
        "get_mla_metadata_v1": f"""{_PLAN}, is_cp_round_robin=False, mla_version=0, dtype_q_nope=None,
            dtype_q_rope=None, dtype_kv_nope=None, dtype_kv_rope=None, dtype_q=None, dtype_kv=None""",
        "mla_decode_stage1_asm_fwd": f"""{_STAGE1}, lse=None, q_scale=None, kv_scale=None, {_PARALLEL},
            valid_split_count=None, use_valid_split_count_reduce=0, causal=True""",
        "mla_reduce_v1": f"{_REDUCE}, num_kv_splits, final_output, final_lse=None",
    },
}
_operators = []  # the registration of the installed double


def install(version="pinned"):
    """Make `import aiter` find a new double, and return it."""
    uninstall()
    double = Double()
    aiter, mla = types.ModuleType("aiter"), types.ModuleType("aiter.mla")
    aiter.mla = mla
    for name, parameters in SIGNATURES[version].items():
        function = _with_signature(parameters, getattr(double, name))
        if name == "mla_decode_fwd":
            mla.mla_decode_fwd = function
        else:
            # The real operators show their parameters only in their torch schemas.
            setattr(aiter, name, function if name == "get_mla_metadata_info_v1" else _hiding_signature(function))
        if name == "mla_reduce_v1":
            kinds = {"max_seqlen_q": "int", "num_kv_splits": "int", "final_lse": "Tensor?"}
            schema = ", ".join(f"{kinds.get(key, 'Tensor')} {key}" for key in inspect.signature(function).parameters)
            _operators.append(torch.library.Library("aiter", "FRAGMENT"))
            _operators[0].define(f"{name}({schema}) -> ()")
    sys.modules.update({"aiter": aiter, "aiter.mla": mla})
    return double


def uninstall():
    """Remove the double, and what the library remembers of any aiter."""
    if _operators:
        _operators.pop()._destroy()
        del sys.modules["aiter"], sys.modules["aiter.mla"]
    if backend := sys.modules.get("mixed_mla.backends.aiter_backend"):
        backend._aiter_calls.cache_clear()
        backend._aiter_plans.clear()


def pretend_mi355x(module=None):
    """Make CPU tensors look as if on an MI355X to a loaded bundle, or to the library. Returns how to undo that."""
    module = module or importlib.import_module("mixed_mla.device")
    real = module.CPU

    def become(device_info):
        module.CPU = device_info
        module.describe_device.cache_clear()

    become(module.DeviceInfo("AMD Instinct MI355X", "gfx950", CUS, 160 * 1024))
    return lambda: become(real)


def _with_signature(parameters, method):
    """A function of these parameters that hands them all to `method`, as attributes of one object."""
    return eval(f"lambda {' '.join(parameters.split())}: call(locals())", {"call": lambda given: method(_bag(given))})


def _bag(values):
    return types.SimpleNamespace(**values)


def _hiding_signature(function):
    return lambda *args, **kwargs: function(*args, **kwargs)


def _require(condition, message):
    if not condition:
        raise RuntimeError(f"aiter double: {message}")


def _require_tensor(name, tensor, dtype, *shape):
    """None in `shape` stands for any size."""
    fits = isinstance(tensor, torch.Tensor) and tensor.dtype is dtype and tensor.ndim == len(shape)
    fits = fits and tensor.is_contiguous() and all(n in (None, m) for n, m in zip(shape, tensor.shape, strict=True))
    _require(fits, f"{name} must be contiguous {dtype} {shape}")


class Double:
    """Models 16 heads and one query token on gfx950. `launches` lists the GPU launches that aiter would have made."""

    def __init__(self):
        self.launches = []
        self.calls = []  # (function name, its arguments)
        self._planned_dtypes = {}  # by the address of a plan's first buffer

    def get_mla_metadata_info_v1(self, a):
        self.calls.append(("get_mla_metadata_info_v1", a))
        _require((a.num_head_qo, a.max_seqlen_qo, a.is_sparse) == (16, 1, False), "only dense 16 x 1 is modelled")
        batch = a.batch_size
        if a.intra_batch_mode:  # here it outranks fast_mode
            items = parts = batch * a.num_kv_splits
        elif a.fast_mode:
            items, parts = batch + CUS - 1, min(batch + CUS - 1, 2 * CUS - 2)
        else:
            items = parts = batch * CUS
        return (2, torch.uint64), *((size, torch.int32) for size in (CUS + 1, (items, 8), batch + 1, (batch, 2), parts))

    def get_mla_metadata_v1(self, a):
        self.calls.append(("get_mla_metadata_v1", a))
        self.launches.append("plan")
        lengths = self._lengths(a.seqlens_qo_indptr, a.seqlens_kv_indptr, a.kv_last_page_lens)
        batch = len(lengths)
        _require((a.num_heads_per_head_k, a.num_heads_k, a.max_seqlen_qo, a.uni_seqlen_qo) == (16, 1, 1, 1), "16 x 1")
        _require(a.page_size == 1 and a.topk == -1, "a larger page, or topk, drops tokens")
        _require(a.kv_granularity.bit_count() == 1, "kv_granularity must be a power of two")
        _require_tensor("work_metadata_ptrs", a.work_metadata_ptrs, torch.uint64, 2)
        _require_tensor("work_info_set", a.work_info_set, torch.int32, None, 8)
        _require_tensor("work_indptr", a.work_indptr, torch.int32, CUS + 1)
        _require_tensor("reduce_indptr", a.reduce_indptr, torch.int32, batch + 1)
        _require_tensor("reduce_final_map", a.reduce_final_map, torch.int32, batch, 2)
        _require_tensor("reduce_partial_map", a.reduce_partial_map, torch.int32, None)

        items, part_ends, parts = [], [0], 0
        for sequence, cuts in enumerate(self._cuts(a, lengths)):
            for begin, end in zip(cuts, cuts[1:], strict=False):
                part = parts if len(cuts) > 2 else -1
                items.append([sequence, part, sequence, sequence + 1, begin, end, cuts[-1] - end, 0])
                parts += part >= 0
            part_ends.append(parts)
        _require(len(items) <= len(a.work_info_set) and parts <= len(a.reduce_partial_map), "the plan overflows")
        a.work_info_set[: len(items)] = torch.tensor(items)
        a.work_indptr.copy_(torch.arange(CUS + 1) * len(items) // CUS)
        a.reduce_indptr.copy_(torch.tensor(part_ends))
        a.reduce_final_map.copy_(torch.arange(batch)[:, None] + torch.arange(2))
        a.reduce_partial_map[:parts] = torch.arange(parts)
        addresses = [a.work_indptr.data_ptr(), a.work_info_set.data_ptr()]
        a.work_metadata_ptrs.view(torch.int64).copy_(torch.tensor(addresses))
        self._planned_dtypes[a.work_metadata_ptrs.data_ptr()] = a.dtype_q, a.dtype_kv

    def _cuts(self, a, lengths):
        """For each sequence, the token offsets that bound its pieces."""
        batch, starts = len(lengths), a.seqlens_kv_indptr.tolist()
        spans = list(zip(starts, starts[1:], strict=False))

        def share(tokens, pieces):
            return math.ceil(tokens / pieces / a.kv_granularity) * a.kv_granularity

        if a.fast_mode:  # here it outranks intra_batch_mode
            _require(a.max_split_per_batch != 0, "max_split_per_batch must not be 0")
            step = share(starts[-1], CUS if a.max_split_per_batch < 0 else min(CUS, a.max_split_per_batch * batch))
            return [[begin, *range((begin // step + 1) * step, end, step), end] for begin, end in spans]
        _require(a.intra_batch_mode, "the third planner is not modelled")
        pieces = [min(length // 196, -(-CUS // batch), a.max_split_per_batch) for length in lengths]
        _require(min(pieces) >= 1, "the planner divides by a split count under 1")
        return [[*range(b, e, share(e - b, n)), e] for (b, e), n in zip(spans, pieces, strict=True)]

    def mla_decode_stage1_asm_fwd(self, a):
        self.calls.append(("mla_decode_stage1_asm_fwd", a))
        self.launches.append("stage1")
        _require(a.num_kv_splits_indptr is None, "a direct call must be persistent")
        _require(getattr(a, "lse", None) is None, "lse got a value, probably a shifted scale")
        attend = self._attention(a, a.Q, a.KV, a.output, a.kv_page_indices, a.softmax_scale)
        self._lengths(a.qo_indptr, a.kv_indptr, a.kv_last_page_lens)
        _require_tensor("work_meta_data", a.work_meta_data, torch.uint64, 2)
        addresses = [a.work_indptr.data_ptr(), a.work_info_set.data_ptr()]
        _require(a.work_meta_data.view(torch.int64).tolist() == addresses, "the plan's buffers were swapped or moved")
        planned = self._planned_dtypes[a.work_meta_data.data_ptr()]
        _require(planned == (a.Q.dtype, a.KV.dtype), f"the plan is for {planned}")
        _require_tensor("splitData", a.splitData, torch.float32, None, 1, 16, 512)
        _require_tensor("splitLse", a.splitLse, torch.float32, len(a.splitData), 1, 16, 1)
        for _, part, query, _, begin, end, _, _ in a.work_info_set[: a.work_indptr[-1]].tolist():
            values, lse = attend(query, begin, end)
            if part < 0:
                a.output[query] = values
            else:
                a.splitData[part, 0], a.splitLse[part, 0] = values, lse

    def mla_reduce_v1(self, a):
        self.calls.append(("mla_reduce_v1", a))
        self.launches.append("reduce")
        _require(a.max_seqlen_q == 1 and getattr(a, "num_kv_splits", 0) in (0, CUS), "bad max_seqlen_q or splits")
        batch = len(a.final_output)
        _require_tensor("final_output", a.final_output, torch.bfloat16, batch, 16, 512)
        _require_tensor("reduce_indptr", a.reduce_indptr, torch.int32, batch + 1)
        _require_tensor("reduce_final_map", a.reduce_final_map, torch.int32, batch, 2)
        _require_tensor("reduce_partial_map", a.reduce_partial_map, torch.int32, None)
        _require_tensor("partial_output", a.partial_output, torch.float32, len(a.reduce_partial_map), 1, 16, 512)
        _require_tensor("partial_lse", a.partial_lse, torch.float32, len(a.reduce_partial_map), 1, 16, 1)
        ends = a.reduce_indptr.tolist()
        for (query, _), begin, end in zip(a.reduce_final_map.tolist(), ends, ends[1:], strict=False):
            if end > begin:
                parts = a.reduce_partial_map[begin:end]
                a.final_output[query] = (a.partial_output[parts, 0] * a.partial_lse[parts, 0].softmax(0)).sum(0)

    def mla_decode_fwd(self, a):
        self.calls.append(("mla_decode_fwd", a))
        self.launches += ["stage1", "merge"]
        _require(a.work_meta_data is None, "only the non-persistent mode is modelled")
        _require(a.q.dtype is a.kv_buffer.dtype, "no non-persistent kernel takes Q and KV of different dtypes")
        _require(a.logit_cap <= 0, "logit_cap is not supported")
        attend = self._attention(a, a.q, a.kv_buffer, a.o, a.kv_indices, 1 / 24 if a.sm_scale is None else a.sm_scale)
        lengths = self._lengths(a.qo_indptr, a.kv_indptr, a.kv_last_page_lens)
        splits = a.num_kv_splits
        # With its own offsets aiter would cap the splits; with the caller's, that is the caller's duty.
        _require_tensor("num_kv_splits_indptr", a.num_kv_splits_indptr, torch.int32, len(lengths) + 1)
        _require(a.num_kv_splits_indptr.tolist() == [i * splits for i in range(len(lengths) + 1)], "split offsets")
        _require(2 <= splits <= -(-min(lengths) // 128), "a split would be alone, or empty")
        for query, (start, length) in enumerate(zip(a.kv_indptr.tolist(), lengths, strict=False)):
            cuts = [start + length * split // splits for split in range(splits + 1)]
            values, lse = map(torch.stack, zip(*map(attend, [query] * splits, cuts, cuts[1:]), strict=True))
            a.o[query] = (values * lse.softmax(0)).sum(0)
        return torch.full_like(a.o, math.nan), None  # scratch, not the result

    def _lengths(self, qo_indptr, kv_indptr, last_page_lens):
        _require_tensor("qo_indptr", qo_indptr, torch.int32, None)
        _require_tensor("kv_indptr", kv_indptr, torch.int32, len(qo_indptr))
        _require_tensor("kv_last_page_lens", last_page_lens, torch.int32, len(qo_indptr) - 1)
        lengths = kv_indptr.diff().tolist()
        _require(qo_indptr.tolist() == list(range(len(qo_indptr))), "only one query token is modelled")
        _require(kv_indptr[0] == 0 and min(lengths) > 0, "an empty sequence, or an offset start, corrupts the batch")
        return lengths

    def _attention(self, a, q, kv, out, indices, sm_scale):
        """Check the operands against the kernel table, and return attend(query, begin, end) -> (values, LSE)."""
        fp8, bf16 = torch.float8_e4m3fn, torch.bfloat16
        _require((q.dtype, kv.dtype) in ((fp8, fp8), (bf16, fp8), (bf16, bf16)), f"no kernel: {q.dtype}, {kv.dtype}")
        _require((a.max_seqlen_q, a.nhead_kv, a.page_size) == (1, 1, 1), "a larger page drops tokens")
        _require(type(sm_scale) is float, "the softmax scale must be a float")
        _require_tensor("Q", q, q.dtype, len(a.qo_indptr) - 1, 16, 576)
        _require_tensor("KV", kv, kv.dtype, None, 1, 1, 576)
        _require_tensor("the output", out, bf16, len(q), 16, 512)
        _require_tensor("the KV indices", indices, torch.int32, int(a.kv_indptr[-1]))
        for name, tensor, scale in (("q_scale", q, a.q_scale), ("kv_scale", kv, a.kv_scale)):
            if tensor.dtype is fp8:
                _require(torch.is_tensor(scale) and (scale.dtype, scale.numel()) == (torch.float32, 1), f"bad {name}")
            else:
                _require(scale is None, f"{name} was given for a bf16 tensor")
        q_scale, kv_scale = (1 if scale is None else scale.item() for scale in (a.q_scale, a.kv_scale))

        def attend(query, begin, end):
            keys = kv.view(torch.uint8)[indices[begin:end], 0, 0].view(kv.dtype).float() * kv_scale
            scores = q[query].float() * q_scale @ keys.T * sm_scale
            peak = scores.amax(-1, keepdim=True)
            weights = (scores - peak).exp()
            total = weights.sum(-1, keepdim=True)
            return weights.to(q.dtype).float() @ keys[:, :512] / total, peak + total.log()

        return attend
