"""A strict stand-in for aiter's MLA decode, in plain torch.

It has the signatures of the leaderboard's aiter ("pinned") or of a later one ("newest"), refuses what the real one
refuses or silently gets wrong, and computes from the plan that it is handed, so a stale plan gives wrong numbers.

To run `submission.py` or a bundle against it on CPU tensors, with TRITON_INTERPRET=1 set before either is loaded:

    double = install("pinned")
    pretend_mi355x(bundle)          # or pretend_mi355x() for the library
    bundle.custom_kernel(data)
    double.launches                 # ["plan", "stage1"], for one
"""

import importlib
import itertools
import math
import sys
import types

import torch

from mixed_mla_cli.emulator.aiter.planner import plan_by_load, plan_by_sequence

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
_PARALLEL = "g_kv_indptr=None, cp_world_size=1, cp_rank=0"
SIGNATURES = {
    "pinned": {
        "mla_decode_fwd": _DECODE,
        "get_mla_metadata_info_v1": _SIZES,
        "get_mla_metadata_v1": f"{_PLAN}, dtype_q=None, dtype_kv=None",
        "mla_decode_stage1_asm_fwd": f"{_STAGE1}, q_scale=None, kv_scale=None",
    },
    "newest": {
        "mla_decode_fwd": f"{_DECODE}, {_PARALLEL}, causal=True",
        "get_mla_metadata_info_v1": f"{_SIZES}, max_split_per_batch=-1",
        "get_mla_metadata_v1": f"""{_PLAN}, is_cp_round_robin=False, mla_version=0, dtype_q_nope=None,
            dtype_q_rope=None, dtype_kv_nope=None, dtype_kv_rope=None, dtype_q=None, dtype_kv=None""",
        "mla_decode_stage1_asm_fwd": f"""{_STAGE1}, lse=None, q_scale=None, kv_scale=None, {_PARALLEL},
            valid_split_count=None, use_valid_split_count_reduce=0, causal=True""",
    },
}


def install(version="pinned"):
    """Make `import aiter` find a new double, and return it."""
    uninstall()
    double = Double()
    aiter, mla = types.ModuleType("aiter"), types.ModuleType("aiter.mla")
    aiter.mla, aiter.is_double = mla, True
    for name, parameters in SIGNATURES[version].items():
        function = _with_signature(parameters, getattr(double, name))
        if name == "mla_decode_fwd":
            mla.mla_decode_fwd = function
        else:
            # The real operators show their parameters only in their torch schemas.
            setattr(aiter, name, function if name == "get_mla_metadata_info_v1" else _hiding_signature(function))
    sys.modules.update({"aiter": aiter, "aiter.mla": mla})
    return double


def uninstall():
    """Remove the double, and what the library remembers of any aiter."""
    if getattr(sys.modules.get("aiter"), "is_double", False):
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

        queues, items, listed, listed_ends = self._queues(a), [], [], [0]
        for sequence, group in itertools.groupby(itertools.chain(*queues), lambda item: item.sequence):
            pieces = list(group)
            for _, begin, end in pieces:
                partial = len(listed) if len(pieces) > 1 else -1
                items.append([sequence, partial, sequence, sequence + 1, begin, end, pieces[-1].end - end, 0])
                listed += [partial] * (len(pieces) > 1 or not a.fast_mode)
            listed_ends.append(len(listed))
        _require(len(items) <= len(a.work_info_set) and len(listed) <= len(a.reduce_partial_map), "the plan overflows")
        a.work_info_set[: len(items)] = torch.tensor(items)
        a.work_indptr.copy_(torch.tensor([0, *itertools.accumulate(map(len, queues))]))
        a.reduce_indptr.copy_(torch.tensor(listed_ends))
        a.reduce_final_map.copy_(torch.arange(batch)[:, None] + torch.arange(2))
        a.reduce_partial_map.fill_(-(2**30))[: len(listed)] = torch.tensor(listed)
        addresses = [a.work_indptr.data_ptr(), a.work_info_set.data_ptr()]
        a.work_metadata_ptrs.view(torch.int64).copy_(torch.tensor(addresses))
        self._planned_dtypes[a.work_metadata_ptrs.data_ptr()] = a.dtype_q, a.dtype_kv

    def _queues(self, a):
        """Each CU's work items."""
        settings = a.seqlens_kv_indptr.tolist(), a.kv_granularity, a.max_split_per_batch
        if a.fast_mode:  # here it outranks intra_batch_mode
            _require(a.max_split_per_batch != 0, "max_split_per_batch must not be 0")
            return plan_by_load(*settings, units=CUS)
        _require(a.intra_batch_mode, "the third planner is not modelled")
        return plan_by_sequence(*settings, units=CUS)

    def mla_decode_stage1_asm_fwd(self, a):
        self.calls.append(("mla_decode_stage1_asm_fwd", a))
        self.launches.append("stage1")
        _require(getattr(a, "lse", None) is None, "lse got a value, probably a shifted scale")
        _require((a.num_kv_splits_indptr is None) != (a.work_meta_data is None), "one schedule must be given")
        attend = self._attention(a, a.Q, a.KV, a.output, a.kv_page_indices, a.softmax_scale)
        lengths = self._lengths(a.qo_indptr, a.kv_indptr, a.kv_last_page_lens)
        _require_tensor("splitData", a.splitData, torch.float32, None, None, 16, 512)
        _require_tensor("splitLse", a.splitLse, torch.float32, *a.splitData.shape[:2], 16, 1)
        a.splitData.fill_(math.nan), a.splitLse.fill_(math.nan)  # so that reading an unwritten partial shows
        if a.work_meta_data is None:
            return self._run_splits(a, attend, lengths)
        _require_tensor("work_meta_data", a.work_meta_data, torch.uint64, 2)
        addresses = [a.work_indptr.data_ptr(), a.work_info_set.data_ptr()]
        _require(a.work_meta_data.view(torch.int64).tolist() == addresses, "the plan's buffers were swapped or moved")
        planned = self._planned_dtypes[a.work_meta_data.data_ptr()]
        _require(planned == (a.Q.dtype, a.KV.dtype), f"the plan is for {planned}")
        _require(a.splitData.size(1) == 1, "persistent partials have a second axis of 1")
        for _, partial, query, _, begin, end, _, _ in a.work_info_set[: a.work_indptr[-1]].tolist():
            values, lse = attend(query, begin, end)
            if partial < 0:
                a.output[query] = values
            else:
                a.splitData[partial, 0], a.splitLse[partial, 0] = values, lse

    def _run_splits(self, a, attend, lengths):
        """Non-persistent mode, which takes the number of splits from the shape of its partials."""
        batch, splits = a.splitData.shape[:2]
        _require(a.Q.dtype is a.KV.dtype, "no non-persistent kernel takes Q and KV of different dtypes")
        _require_tensor("num_kv_splits_indptr", a.num_kv_splits_indptr, torch.int32, len(lengths) + 1)
        _require(a.num_kv_splits_indptr.tolist() == [i * splits for i in range(batch + 1)], "split offsets")
        _require(2 <= splits <= -(-min(lengths) // 128), "a split would be alone, or empty")
        for (query, length), split in itertools.product(enumerate(lengths), range(splits)):
            begin, end = (a.kv_indptr[query] + length * cut // splits for cut in (split, split + 1))
            a.splitData[query, split], a.splitLse[query, split] = attend(query, begin, end)

    def mla_decode_fwd(self, a):
        _require(False, "mla_decode_fwd would add a launch of its own; only its signature is modelled")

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
