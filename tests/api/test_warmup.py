"""After `warmup`, no call that it was told of needs another kernel."""

import itertools
from dataclasses import replace

import pytest
import torch
from cases import make_case, same_bits

import mixed_mla
from mixed_mla import TritonRow
from mixed_mla.api import arguments, warmup
from mixed_mla.device import KNOWN_DEVICES
from mixed_mla.runtime import launch_cache
from mixed_mla.runtime.precompile import variants_of

MODELS = {
    "decode_paged": {"page_size": 64},
    "decode_paged+qo_indptr": {"page_size": 16, "kv_format": "bf16", "kv_pair": True, "q_pair": True, "sinks": True},
    "decode": {"kv_format": "mxfp4", "widths": (256, 64), "q_dtype": torch.float16, "causal": False},
    "decode+kv_indices": {"layout": "page_list", "index_dtype": torch.int64, "q_dtype": torch.float8_e4m3fn},
    "decode_sparse": {"layout": "topk", "page_size": 64, "kv_format": "fp8_ds_mla"},
    "decode_sparse+topk_lens": {"layout": "topk", "page_size": 64, "topk_lens": True, "float_scales": True},
}


def steps(call, device="cpu"):
    for kv_lens, q_len in itertools.product(([1], [3000], [70] * 19), (1, 2, 3, 8)):
        q_lens = [q_len] + [1] * (len(kv_lens) - 1) if "qo_indptr" in call else q_len
        yield make_case(kv_lens, q_lens, device=device, **MODELS[call])


def warm_up_for(case, call, **options):
    kv = list(case.arguments.values())[1]
    index_dtype = case.index[0].dtype
    options = {"kv_scale": case.kv_scale, "q_dtype": case.q.dtype, "index_dtype": index_dtype, **options}
    mixed_mla.warmup(kv, 16, calls=[call, "append"], **options)


@pytest.fixture
def pretend(monkeypatch):
    """CPU tensors pass for a GPU's. Returns the (problem, row) pairs given to the pool, and those that calls bind."""
    pytest.importorskip("triton")

    def on(arch):
        compiled, bound = [], []
        monkeypatch.setattr(arguments, "describe_device", lambda _: KNOWN_DEVICES[arch])
        monkeypatch.setattr(warmup, "_precompile", compiled.extend)
        monkeypatch.setattr(warmup, "bind_row", lambda *pair: lambda tensors: None)
        monkeypatch.setattr(launch_cache, "bind_row", lambda *pair: lambda tensors: bound.append(pair))
        return compiled, bound

    yield on
    mixed_mla.use_tables(None)


@pytest.mark.parametrize("arch", ["sm90", "gfx950"])
@pytest.mark.parametrize("call", MODELS)
def test_later_calls_need_no_other_variant(call, arch, pretend):
    compiled, bound = pretend(arch)
    warm_up_for(next(steps(call)), call)
    for case in steps(call):
        case.call(), case.run()
    ready, needed = ({variant for pair in pairs for variant in variants_of(*pair)} for pairs in (compiled, bound))
    assert needed and needed <= ready and len(ready) <= 8


def test_the_rows_of_a_table_in_use_are_compiled_too(pretend):
    compiled, _ = pretend("sm90")
    mine = TritonRow(programs=5, tile=16)
    mixed_mla.use_tables({"H100": {(3, 640): mine}, "A100": {(3, 640): replace(mine, programs=6)}})
    warm_up_for(make_case([9], page_size=64), "decode_paged", max_q_len=3)
    assert [(problem.shape.q_len, row) for problem, row in compiled if isinstance(row, TritonRow)] == [(1, mine)]
    assert {problem.shape.q_len for problem, _ in compiled} == {1, 2, 3}


@pytest.mark.parametrize("call", MODELS)
def test_the_cache_is_left_alone(call):
    case = next(steps(call))
    before = [tensor.view(torch.uint8).clone() for tensor in (case.kv, case.kv_scale) if torch.is_tensor(tensor)]
    warm_up_for(case, call, max_q_len=2)
    assert all(map(same_bits, (case.kv, case.kv_scale), before))


def test_index_dtypes_by_name(pretend):
    compiled, _ = pretend("sm90")
    warm_up_for(make_case([9], page_size=64), "decode_paged", index_dtype={"block_table": torch.int64})
    tensors = compiled[0][0].tensors
    assert (tensors.kv_indices.dtype, tensors.kv_lens.dtype) == (torch.int64, torch.int32)


def test_bad_arguments_are_named():
    kv, scale = mixed_mla.allocate_cache(1, 64, "fp8")
    good = {"kv_pages": kv, "heads": 16, "kv_scale": scale}
    bads = {"kv_pages": "fp8", "heads": 0, "kv_scale": None, "max_q_len": 10**6, "calls": "decode", "math": "fp4"}
    bads |= {"q_dtype": torch.float32, "out_dtype": torch.float16, "index_dtype": {"table": torch.int64}}
    for name, bad in bads.items():
        with pytest.raises((TypeError, ValueError), match=f"^{name} must be"):
            mixed_mla.warmup(**{**good, name: bad})


@pytest.mark.gpu
def test_nothing_compiles_afterwards(monkeypatch):
    import triton

    cases = list(steps("decode_paged", "cuda"))
    warm_up_for(cases[0], "decode_paged")
    compilations = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda **facts: compilations.append(facts["src"].name))
    for case in cases:
        slots = torch.arange(len(case.q), device="cuda")
        mixed_mla.append(case.q[:, 0, 0, :512], case.q[:, 0, 0, 512:], case.kv, slots, kv_scale=case.kv_scale)
        case.call()
    assert not compilations
