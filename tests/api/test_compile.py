"""What works eagerly works under torch.compile, in one graph and with the same bits."""

import numpy
import pytest
import torch
from cases import LAYOUTS, assert_correct, make_case, same_bits
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code
from torch.testing._internal.two_tensor import TwoTensor

import mixed_mla
import submission
from mixed_mla import TorchRow, TritonRow

FN = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def traced(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


@pytest.mark.parametrize("name", ["decode", "decode_paged", "decode_sparse"])
def test_opcheck(name):
    # opcheck compares inputs by arithmetic that torch has for neither FP8 nor FP4, and trips on NaN.
    layout = {"decode": "ragged", "decode_paged": "paged", "decode_sparse": "topk"}[name]
    case = make_case([48, 16], kv_format="mxfp4", layout=layout, page_size=16, margin=0)
    case.kv_scale.view(torch.uint8).clamp_(max=127)
    index = [tensor for tensor in case.index if tensor is not None]
    arguments = case.q, case.kv.view(torch.uint8), *index, case.kv_scale.view(torch.uint8), 0.1
    for suffix, first in (("", ()), ("_out", (case.call().zero_(),))):
        report = torch.library.opcheck(getattr(torch.ops.mixed_mla, name + suffix), (*first, *arguments))
        assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_argument_reaches_the_call(layout):
    forms = [
        {"q_pair": True, "kv_pair": True, "q_dtype": FN, "float_scales": True, "causal": False, "sinks": True},
        {"kv_format": "mxfp4", "widths": (256, 64), "index_dtype": torch.int64, "topk_lens": True},
        {"q_dtype": FN, "q_lens": 1 if layout == "topk" else [3, 1]},
    ]
    for form in forms:
        case = make_case([40, 7], **{"q_lens": 2, "heads": 2, **form}, layout=layout, page_size=4)
        results = traced(case.function)(**case.arguments, return_lse=True, v_head_dim=case.widths.latent)
        assert_correct(case, *results)


def test_changing_sizes_make_one_more_graph():
    counter = CompileCounterWithBackend("aot_eager")
    decode = traced(mixed_mla.decode, counter)
    for batch in range(2, 6):
        case = make_case([9] * batch, q_lens=batch, heads=2)
        assert_correct(case, decode(**case.arguments, max_q_len=batch))
    assert counter.frame_count == 2


def test_each_row_and_option_is_honoured():
    case = make_case([40, 7])
    decode = traced(mixed_mla.decode)
    assert_correct(case, decode(**case.arguments, row=TorchRow()))
    for programs in (0, -1, -2):
        with pytest.raises(ValueError, match=f"programs must be .* got {programs}"):
            decode(**case.arguments, row=TritonRow(programs=programs))
    for name, bad in (("math", "fp4"), ("max_q_len", -1), ("v_head_dim", 576)):
        with pytest.raises(ValueError, match=f"^{name} must be"):
            traced(lambda **options: case.call(**options))(**{name: bad})
    with pytest.raises(TypeError, match="^sm_scale must be given"):
        decode(**{**case.arguments, "sm_scale": None})


def test_q_from_a_layer_that_has_gradients():
    case, layer = make_case([40, 7]), torch.nn.Linear(576, 576, dtype=torch.bfloat16)

    def step(x):
        return case.call(q=layer(x)) * 2

    assert same_bits(traced(step)(case.q), step(case.q)) and not step(case.q).requires_grad


def test_scales_from_numpy():
    case = make_case([40, 7], float_scales=True)
    case.sm_scale = 192**-0.5
    for step in (
        lambda: case.call(sm_scale=1 / numpy.sqrt(192), max_q_len=numpy.max([1, 1])),
        lambda scale=numpy.float32(case.kv_scale): case.call(kv_scale=scale),  # noqa: B008
    ):
        assert_correct(case, traced(step)())
        assert_correct(case, step())


def test_scales_that_keep_changing_do_not_keep_compiling():
    case = make_case([40, 7], heads=2, q_dtype=FN, float_scales=True)
    counter = CompileCounterWithBackend("aot_eager")
    decode = traced(mixed_mla.decode, counter)
    for _ in range(12):
        case.sm_scale, case.kv_scale, case.q_scale = case.sm_scale * 0.9, case.kv_scale * 1.1, case.q_scale * 0.95
        assert_correct(case, decode(**case.arguments))
    assert counter.frame_count <= 3


def test_inductor_writes_out_and_the_cache_in_place(device):
    case = make_case([40, 7], kv_format="mxfp4", page_size=16, device=device)
    case.kv_scale = case.kv_scale.view(torch.uint8)
    out, x = case.call().zero_(), torch.randn(2, 576, device=device).bfloat16()
    slots = torch.tensor([case.slots(0)[-1], case.slots(1)[-1]], device=device)

    def step(x, kv, scales, out):
        mixed_mla.append(x[:, :512], x[:, 512:], kv, slots, kv_scale=scales)
        return case.call(kv_pages=kv, kv_scale=scales, out=out, return_lse=True)

    version = out._version
    (result, lse), [code] = run_and_get_code(traced(step, "inductor"), x, case.kv, case.kv_scale, out)
    assert result is out and out._version > version
    assert_correct(case, out, lse)
    stored = mixed_mla.dequantize(case.kv, case.kv_scale).view(-1, 576)[slots]
    assert same_bits(stored, mixed_mla.dequantize(*mixed_mla.quantize_mxfp4(x)))
    assert "empty_strided" not in code.partition("def call(")[2].partition("return")[0], "nothing is copied"


def test_inductor_takes_e8m0_scales():
    case, x = make_case([40, 7], kv_format="mxfp4"), torch.randn(1, 576)
    out, before, slots = case.call().zero_(), case.call(), torch.tensor([5])
    torch.compile(mixed_mla.append)(x, None, case.kv, slots, kv_scale=case.kv_scale)
    assert_correct(case, traced(mixed_mla.decode, "inductor")(**case.arguments, out=out))
    assert not same_bits(out, before)


def test_the_cache_calls_trace():
    def step(x, lses):
        pair, rows = mixed_mla.quantize_mxfp4(x), mixed_mla.quantize_fp8_ds_mla(x)
        values = [mixed_mla.dequantize(*cache) for cache in (pair, (rows,), mixed_mla.quantize_fp8(x, scale=0.1))]
        return mixed_mla.merge_states(values, lses)

    x, lses = torch.randn(5, 576, requires_grad=True), torch.randn(3, 5)
    assert all(map(same_bits, traced(step, "inductor")(x, lses), step(x, lses)))


@pytest.mark.gpu
def test_reduce_overhead_replays_with_new_values():
    cases = [make_case(lens, page_size=16, device="cuda", seed=lens[0]) for lens in ([900, 70], [70, 900]) * 3]
    decode = torch.compile(mixed_mla.decode_paged, fullgraph=True, mode="reduce-overhead")
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for case in cases:
        assert_correct(case, *decode(**case.arguments, return_lse=True))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


def test_a_tensor_that_wraps_another_is_unwrapped_or_refused(device):
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    case = make_case([40, 7], device=device)
    expected, q = case.call(), AsyncCollectiveTensor(case.q)
    q.completed = True
    for _ in ("cold", "warm"):
        assert same_bits(case.call(q=q), expected)
        assert same_bits(case.call(q=TwoTensor(case.q * 0, case.q)).b, expected)
        assert same_bits(case.call(q=torch.nn.Parameter(case.q)), expected)
    submission.custom_kernel(case.competition_data())
    with pytest.raises(TypeError, match="^q must be .* AsyncCollectiveTensor with no strided storage"):
        submission.custom_kernel((q, *case.competition_data()[1:]))
