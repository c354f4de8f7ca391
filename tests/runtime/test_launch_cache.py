"""A repeated call skips its checks. It must still read the new tensors, and notice any change of layout or setting."""

import gc
import weakref
from dataclasses import replace

import numpy
import pytest
import torch
from cases import LAYOUTS, assert_correct, make_case, recorded_operators

import submission
from mixed_mla import TorchRow
from mixed_mla.api import competition, decode
from mixed_mla.problem import Tensors
from mixed_mla.runtime import launch_cache

FN = torch.float8_e4m3fn


def shifted(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)


def every_other(tensor):
    return torch.stack([tensor, tensor.flip(-1)], -1)[..., 0]


@pytest.fixture
def launches(monkeypatch):
    """The (problem, row, tensors) of each launch."""
    seen, bind_row = [], launch_cache.bind_row

    def recording(problem, row):
        launch = bind_row(problem, row)
        return lambda tensors: seen.append((problem, row, tensors)) or launch(tensors)

    monkeypatch.setattr(launch_cache, "bind_row", recording)
    return seen


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_repeated_call_reads_new_values_and_lengths_without_checking_again(layout, monkeypatch):
    first, second = (make_case(lens, layout=layout, page_size=16, seed=lens[0]) for lens in ([40, 9], [9, 40]))
    earlier = first.call(return_lse=True)
    monkeypatch.setattr(decode, "prepare_library_call", None)
    assert_correct(second, *second.call(return_lse=True))
    assert_correct(first, *earlier)


def test_a_repeated_custom_kernel_allocates_its_output_and_no_more(monkeypatch):
    monkeypatch.setattr(launch_cache, "bind_row", lambda problem, row: lambda tensors: None)
    data = make_case([32, 32]).competition_data()
    first = submission.custom_kernel(data)
    monkeypatch.setattr(competition, "_prepare_competition", None)
    with recorded_operators() as operators:
        second = submission.custom_kernel(data)
    assert operators == {"new_empty"} and first.data_ptr() != second.data_ptr()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_setting_is_part_of_the_key(layout, launches):
    q_lens = 1 if layout == "topk" else [2, 1]
    case = make_case([40, 9], q_lens, 2, layout=layout, page_size=4, q_dtype=FN, float_scales=True)
    assert_correct(case, case.call())
    changes = [{"sm_scale": 0.01}, {"q_scale": 0.01}, {"kv_scale": 0.02}] + [{"causal": False}] * (layout != "topk")
    for change in changes:
        assert_correct(replace(case, **change), case.call(**change))
    out, lse = case.call(return_lse=True)
    assert_correct(case, out, lse)
    assert torch.is_tensor(case.call())
    case.call(math="fp8")
    assert [problem.math for problem, _, _ in launches[-2:]] == ["16-bit", "fp8"]
    if layout != "topk":
        case.call(max_q_len=3)
        assert [problem.shape.q_len for problem, _, _ in launches[-2:]] == [2, 3]


def test_every_fact_of_a_tensor_is_part_of_the_key():
    case = make_case([40, 9], heads=2, kv_format="bf16")
    case.call()
    heads_first = case.q.transpose(0, 1).contiguous().transpose(0, 1)
    fewer = case.with_index([0, 1, 1], case.index[1])
    for changed in (replace(case, q=heads_first), replace(case, q=case.q.half()), replace(fewer, q=case.q[:1])):
        assert_correct(changed, changed.call())
    with pytest.raises(ValueError, match="^kv must be 16-byte aligned"):
        case.call(kv=shifted(case.kv))
    with pytest.raises(ValueError, match="^kv must be on cpu"):
        case.call(kv=case.kv.to("meta"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_small_tensors_in_odd_layouts_are_copied_on_every_call(layout, launches):
    for seed in range(2):
        options = {"q_pair": True, "sinks": True, "topk_lens": True, "seed": seed}
        case = make_case([40, 9], 2, 2, layout=layout, page_size=4, **options)
        odd = replace(
            case,
            q=shifted(case.q),
            q_rope=case.q_rope.new_zeros(*case.q.shape[:-1], 68)[..., :64].copy_(case.q_rope),
            index=tuple(map(every_other, case.index)),
            sinks=every_other(case.sinks),
            kv_scale=case.kv_scale.double(),
        )
        assert_correct(case, odd.call())
    (cold, _, _), (warm, _, tensors) = launches
    assert cold is warm and tensors.kv.data_ptr() == case.kv.data_ptr()
    for role, tensor in zip(Tensors._fields, tensors, strict=True):
        assert tensor is None or tensor.is_contiguous(), role
    assert (tensors.q.data_ptr() % 16, tensors.kv_scale.dtype) == (0, torch.float32)


def test_rope_tensors_with_no_columns_never_reach_a_launch(launches):
    case = make_case([9], widths=(512, 0), q_pair=True, kv_pair=True)
    case.call(), case.call()
    assert [(tensors.q_rope, tensors.kv_rope) for _, _, tensors in launches] == [(None, None)] * 2


@pytest.mark.parametrize("is_warm", [False, True], ids=["cold", "warm"])
@pytest.mark.parametrize("name", ["q", "q_rope", "kv", "kv_scale", "sinks", "index"])
def test_out_that_overlaps_an_input_by_one_element_is_refused(name, is_warm):
    case = make_case([9, 4, 3], heads=4, page_size=16, q_pair=True, sinks=True, q_lens=2)
    original = case.index[0] if name == "index" else getattr(case, name)
    original = original.expand(4) if name == "kv_scale" else original
    out_bytes, size = case.call().nbytes, -(-original.nbytes // 16) * 16
    room = torch.zeros(2 * out_bytes + size, dtype=torch.uint8)
    moved = room[out_bytes:][: original.nbytes].view(original.dtype).view(original.shape).copy_(original)
    moved = {"index": (moved, case.index[1]), "kv_scale": moved[:1]}.get(name, moved)
    case = replace(case, **{name: moved})

    def call_with_out_at(start):
        if not is_warm:
            launch_cache.warm_calls.clear()
        return case.call(out=room[start:][:out_bytes].view(torch.bfloat16).view(3, 2, 4, 512))

    for start in (0, out_bytes + size):
        assert_correct(case, call_with_out_at(start))
    for start in (16, out_bytes + size - 16):
        with pytest.raises(ValueError, match="^out must not overlap an input"):
            call_with_out_at(start)


def test_out_may_not_reach_the_last_page_of_a_padded_cache():
    case = make_case([9], heads=1, kv_format="bf16", page_size=4, page_padding=2**16)
    with pytest.raises(ValueError, match="^out must not overlap an input, .* kv$"):
        case.call(out=case.kv[-1:, -1:, :, :512])


def test_an_axis_of_one_element_may_have_any_stride(launches):
    case = make_case([9], heads=2, page_size=1)
    odd = case.kv.as_strided(case.kv.shape, (576, 2**40 + 1, 3, 1))
    assert_correct(case, case.call(kv_pages=odd))
    assert launches[0][0].tensors.kv.stride() == (576, 576, 1)


def test_a_column_of_top_k_lengths_is_made_contiguous(launches):
    case = make_case([9, 4], heads=2, layout="topk", topk_lens=True)
    for _ in ("cold", "warm"):
        assert_correct(case, case.call(topk_lens=case.index[1][:, None].repeat(1, 3)[:, :1]))
        assert launches[-1][2].kv_lens.is_contiguous()


def test_custom_kernel_notices_sliced_scales_on_a_warm_call(monkeypatch):
    monkeypatch.setattr(submission, "KV_FORMAT", "mxfp4")
    case = make_case([20], heads=1, kv_format="mxfp4")
    submission.custom_kernel(replace(case, kv=case.kv[:-2]).competition_data())
    with pytest.raises(ValueError, match="^kv_scale must be sliced"):
        submission.custom_kernel(replace(case, kv=case.kv[2:]).competition_data())


def test_writing_out_bumps_its_version():
    case = make_case([9])
    out = case.call()
    for _ in ("cold", "warm"):
        before = out._version
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(launch_cache, "bind_row", lambda problem, row: lambda tensors: None)  # as a kernel is unseen
            case.call(out=out)
        assert out._version > before


@pytest.mark.parametrize("page_size", [None, 10], ids=["ragged", "paged"])
def test_a_sliced_mxfp4_cache_needs_its_scales_sliced_too(page_size):
    whole = make_case([1000], heads=1, kv_format="mxfp4", page_size=page_size, margin=0)
    cut = 100 // (page_size or 1)
    index = ([[3, 2]], [20]) if page_size else ([0, 1], [0, 20])
    head = replace(whole.with_index(*index), kv=whole.kv[:-cut])
    for _ in ("cold", "warm"):  # the head has the same shapes as the tail, and is right with all of the scales
        with pytest.raises(ValueError, match="^kv_scale must be sliced as the cache is"):
            replace(head, kv=whole.kv[cut:]).call()
        assert_correct(head, head.call())
    for scales in (whole.kv_scale[100:], whole.kv_scale[100:1000].view(torch.uint8).clone()):
        tail = replace(head, kv=whole.kv[cut:], kv_scale=scales)
        assert_correct(tail, tail.call())
    with pytest.raises(ValueError, match="^kv_scale must be sliced as the cache is"):
        replace(head, kv=whole.kv[3 * cut :].view(torch.uint8).clone()).call()


def test_mxfp4_layers_of_one_pool_and_scales_shaped_like_pages():
    case = make_case([30], heads=1, kv_format="mxfp4", page_size=10, margin=0)
    kv, scales = (torch.stack([tensor.view(torch.uint8)] * 3) for tensor in (case.kv, case.kv_scale))
    assert_correct(case, case.call(kv_pages=kv[2], kv_scale=scales[2]))
    assert_correct(case, case.call(kv_scale=scales[1, :30].view(3, 10, 1, 24)))
    with pytest.raises(ValueError, match="^kv_scale must be .* evenly spaced"):
        case.call(kv_scale=scales[:, :10])


def test_numpy_scalars_and_tensors_as_settings():
    case = make_case([9, 4], [1, 2], heads=2, float_scales=True)
    options = {"max_q_len": numpy.int64(2), "causal": numpy.True_, "v_head_dim": numpy.int32(512)}
    assert_correct(case, case.call(sm_scale=numpy.float32(1 / 24), kv_scale=numpy.float64(case.kv_scale), **options))
    sm_scale = torch.zeros(())
    for case.sm_scale in (0.1, 0.2):
        assert_correct(case, case.call(sm_scale=sm_scale.fill_(case.sm_scale)))


def test_nothing_of_a_call_is_kept_alive():
    case = make_case([9], kv_format="mxfp4", page_size=4, sinks=True)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (*case.inputs, *case.run(TorchRow()))]
    del case
    gc.collect()
    assert len(launch_cache.warm_calls) == 1 and not any(storage() is not None for storage in storages)


def test_only_so_many_calls_are_remembered(monkeypatch):
    monkeypatch.setattr(launch_cache, "MAX_WARM_CALLS", 2)
    case = make_case([5], heads=1)
    for step in range(5):
        case.call(sm_scale=step / 10)
        assert 1 <= len(launch_cache.warm_calls) <= 2
