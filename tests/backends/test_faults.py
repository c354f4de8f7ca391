"""The kinds of fault that decode kernels are known for, on every backend, cache format and layout.

Cases keep to 16 query rows a sequence and one page size, so that each target compiles one kernel. The interpreter is
slow, so it gets short sequences and the three pairs that cover each format and layout.
"""

import math
import threading
from dataclasses import dataclass, replace

import pytest
import torch
from cases import assert_correct, exact, make_case, poison, same_bits, stored_keys
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from mixed_mla import TorchRow, TritonRow, quantize_fp8, quantize_mxfp4

PAGE_SIZE = 16
PAIRS = [(kv_format, layout) for kv_format in ("bf16", "fp8", "mxfp4") for layout in ("ragged", "paged")]


@dataclass(frozen=True)
class Target:
    runner: str  # "torch", "interpreter", or on a GPU "default" and "portable"
    kv_format: str
    layout: str

    @property
    def on_gpu(self):
        return self.runner in ("default", "portable")

    @property
    def long(self):
        """A length that is split among programs, or into several steps of the torch backend."""
        return {"torch": 9001, "interpreter": 101}.get(self.runner, 5003)

    @property
    def options(self):
        row = {
            "torch": TorchRow(kv_format=self.kv_format),
            "interpreter": TritonRow(kv_format=self.kv_format, programs=3, tile=32),
            "portable": TritonRow(kv_format=self.kv_format, programs=61, tile=32),
        }.get(self.runner)
        return {"row": row} if self.layout == "paged" else {"row": row, "max_q_len": 1}

    def case(self, kv_lens, q_lens=1, heads=4, **options):
        page_size = PAGE_SIZE if self.layout == "paged" else None
        return make_case(kv_lens, q_lens, heads, self.kv_format, page_size, "cuda" if self.on_gpu else "cpu", **options)

    def run(self, case):
        return case.run(**self.options)

    def check(self, case):
        out, lse = self.run(case)
        assert_correct(case, out, lse)
        return out, lse


def targets(runner, pairs, *marks):
    return [pytest.param(Target(runner, *pair), id="-".join((runner, *pair)), marks=marks) for pair in pairs]


GPU_TARGETS = targets("default", PAIRS, pytest.mark.gpu) + targets("portable", PAIRS, pytest.mark.gpu)
INTERPRETED = [("bf16", "paged"), ("fp8", "ragged"), ("mxfp4", "paged")]
TARGETS = (
    targets("torch", [*PAIRS, ("fp8_ds_mla", "paged")])
    + targets("interpreter", INTERPRETED, pytest.mark.interpreter)
    + GPU_TARGETS
)


@pytest.fixture(scope="module", params=TARGETS)
def target(request):
    """Module scope keeps a target's tests together, so that parallel workers compile different kernels."""
    return request.param


on_gpu_only = pytest.mark.parametrize("target", GPU_TARGETS, indirect=True)


def test_empty_and_short_sequences_among_live_ones(target):
    out, lse = target.check(target.case([0, target.long, 0, 0, 1, 2, 65, 0], q_lens=3))
    assert not out.isnan().any() and not lse.isnan().any()


def test_nothing_to_attend_to(target):
    target.check(target.case([0, 0, 0], margin=0))
    target.check(target.case([]))
    target.check(target.case([5, 9], q_lens=0))


def test_queries_that_are_uneven_absent_or_unowned(target):
    if target.layout == "ragged":
        case = target.case([40, target.long, 7, 0, 30], [0, 8, 1, 0, 4])
        target.check(case)  # the hint of one query a sequence is wrong
        target.check(case.with_index([2, 2, 8, 9, 9, 11], case.index[1]))
    else:
        target.check(target.case([40, 3, 4], q_lens=4))


def test_what_new_memory_holds_is_never_read(target):
    """In deterministic mode torch fills empty tensors: floats with NaN, and integers with their largest value."""
    case = target.case([target.long, 3, target.long // 2], heads=3)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        result = target.run(case)
    finally:
        torch.use_deterministic_algorithms(False)
    assert_correct(case, *result)


def test_nan_in_a_live_token_shows(target):
    case = target.case([target.long, 40, 40, 40, 40])
    poison(case, [case.slots(0)[target.long // 2]], slice(7, 8))
    poison(case, [case.slots(1)[-1]], slice(575, 576))  # only a key
    poison(case, [case.slots(3)[0]], slice(510, 511))
    case.q[4, ..., 1, 300] = math.nan
    out, _ = target.check(case)
    assert out.view(5, -1).isnan().all(1).tolist() == [True, True, False, True, False]


def test_out_of_range_sequences_give_nan_and_harm_no_other(target):
    case = target.case([40, 33, 20, 50, 17, 9])
    first, second = (tensor.tolist() for tensor in case.index)
    if target.layout == "paged":
        first[0][2], first[2][0] = len(case.kv), -1
        second[3], second[5] = len(first[0]) * PAGE_SIZE + 1, -1
        bad = [(first, second), (case.index[0], [2**31 - 1, 33, -(2**31), 50, 17, 9])]
    else:
        bad = [
            (first, [-1, *second[1:3], 2**31 - 1, *second[4:6], len(case.kv) + 1]),
            (first, [second[0], second[2], second[1], second[3], -(2**31), *second[5:]]),
            ([-(2**31), 1, 3, 2, 4, 5, 2**31 - 1], second),
        ]
    for index in bad:
        out, _ = target.check(case.with_index(*index))
        assert out.isnan().any() and not out.isnan().all()


@pytest.mark.parametrize(
    "q_gain, kv_gain, sm_scale",
    [(0, 1, 1 / 24), (300, 1, 1 / 24), (1e20, 1e-10, 1e-11), (1e-25, 1e25, 1 / 24), (1, 1, -0.1), (1, 1, 0)],
    ids=["zero-q", "peaked", "large-q-small-cache", "small-q-large-cache", "negative-scale", "zero-scale"],
)
def test_extreme_values(target, q_gain, kv_gain, sm_scale):
    target.check(replace(target.case([target.long, 5], q_gain=q_gain, kv_gain=kv_gain), sm_scale=sm_scale))


def test_magnitudes_that_differ_within_one_call(target):
    case = target.case([target.long, 33])
    case.q[..., 0, :] *= 1e-9
    case.q[..., 1, :] *= 100
    if target.kv_format == "mxfp4":  # scales far from 1, and from each other, that Q makes up for
        shifts = torch.tensor([-40, 0, 40] * 6, device=case.q.device)
        scales = case.kv_scale.view(torch.uint8)[:, :18]
        scales.copy_(torch.where(scales == 255, 255, scales + shifts))
        case.q *= (2.0 ** -shifts.repeat_interleave(32)).bfloat16()
    target.check(case)


def test_one_token_decides_the_output(target):
    """Each head's query points at one token: the first, the last, and those around every possible split."""
    length = 2051 if target.on_gpu else target.long
    step = {"torch": 8192, "interpreter": 32}.get(target.runner, 16)
    positions = [0, length - 1] + [cut + side for cut in range(step, length, step) for side in (-1, 0)]
    case = target.case([length], heads=16)
    keys = stored_keys(case, case.slots(0))
    for start in range(0, len(positions), 16):
        chosen = (positions[start : start + 16] * 16)[:16]
        case.q.view(16, 576).copy_(keys[chosen])
        out, _ = target.run(case)
        torch.testing.assert_close(out.view(16, 512).double(), keys[chosen, :512], atol=0.002, rtol=0.01)

    # And the other way round: the output follows a token whose value changes, here in sign and so in its key too.
    chosen = (positions * 4)[:16]
    case.q.view(16, 576).copy_(-keys[chosen])
    signs = {"bf16": -0x8000, "fp8": -0x7F80, "mxfp4": -0x7778}.get(target.kv_format)  # 0x8000, 0x8080 and 0x8888
    if target.kv_format == "fp8_ds_mla":
        signs = torch.tensor([-0x7F80] * 256 + [0] * 8 + [-0x8000] * 64, dtype=torch.int16, device=case.q.device)
    words = case.kv.view(torch.uint8).view(torch.int16).flatten(0, -2)
    words[[case.slots(0)[position] for position in set(chosen)]] ^= signs
    out, _ = target.run(case)
    torch.testing.assert_close(out.view(16, 512).double(), -keys[chosen, :512], atol=0.002, rtol=0.01)


def test_strided_inputs(target):
    case = target.case([70, 33], q_lens=2)
    kv = case.kv.view(torch.uint8)
    room = kv.new_full((len(kv), kv.size(1) + 1, *kv.shape[2:-1], kv.size(-1) + 48), 0xFF)
    spread = room[:, 1:, ..., 16:-32].copy_(kv).view(case.kv.dtype)
    heads_first = case.q.transpose(0, -2).contiguous().transpose(0, -2)
    target.check(replace(case, q=heads_first, kv=spread))
    every_other = torch.stack([case.q, case.q * math.nan], -1)[..., 0]
    index = (torch.cat([case.index[0]] * 2, 1)[:, : case.index[0].size(1)], case.index[1]) if case.paged else case.index
    target.check(replace(case, q=every_other, index=index))


def test_calls_leave_inputs_and_earlier_results_alone_and_repeat_exactly(target):
    case, other = target.case([target.long, 1, 70]), target.case([33, 90], seed=1)
    before = [tensor.view(torch.uint8).clone() for tensor in case.inputs]
    first = case.call(**target.options)
    kept = first.clone()
    with pytest.raises(ValueError, match="^q must be"):
        replace(case, q=case.q.float()).call(**target.options)
    other.call(**target.options)
    repeats = torch.stack([case.call(**target.options) for _ in range(1000 if target.on_gpu else 1)])
    assert same_bits(repeats, kept.expand_as(repeats)) and same_bits(first, kept)
    assert all(map(same_bits, case.inputs, before))
    assert_correct(case, first)


def test_random_batches_match_float64(target):
    longest, examples = {"torch": (300, 15), "interpreter": (70, 4)}.get(target.runner, (3000, 25))
    lengths = st.one_of(st.integers(0, longest), st.sampled_from([0, 1, 15, 16, 17, 63, 64, 65]))

    @settings(max_examples=examples, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
    @given(st.lists(st.tuples(lengths, st.integers(0, 8)), min_size=1, max_size=6), st.integers(1, 16), st.data())
    def check(sequences, heads, data):
        kv_lens, q_lens = map(list, zip(*sequences, strict=True))
        if target.layout == "paged":
            q_lens = data.draw(st.integers(1, min(8, 16 // heads)))
        seed, q_gain = data.draw(st.integers(0, 999)), data.draw(st.sampled_from([0.1, 1, 5]))
        target.check(target.case(kv_lens, q_lens, heads, seed=seed, q_gain=q_gain))

    check()


def test_sequences_may_share_tokens(target):
    case = target.case([70, 40, 50])
    first, second = case.index
    if case.paged:
        first[1, :2] = first[2, :2] = first[0, :2]
        first[2, 2] = first[2, 0]
    else:  # a sequence with no queries may step back, and then has no rows to spoil
        case = case.with_index([0, 1, 1, 3], [3, 73, 3, 60])
    out, _ = target.check(case)
    assert not out.isnan().any()


@on_gpu_only
def test_many_sequences(target):
    case = target.case([(37 * i) % 50 for i in range(1100)], heads=1)
    expected, _ = case.run(TorchRow(kv_format=target.kv_format))
    torch.testing.assert_close(target.run(case)[0], expected, atol=0.03, rtol=0.02)


@on_gpu_only
def test_many_query_rows(target):
    case = target.case([700, 0, 2, 2500], q_lens=3, heads=37)
    assert_correct(case, *case.run(target.options["row"]))


@on_gpu_only
def test_caches_beyond_4_gib(target):
    """The live tokens are moved to the far end of a cache whose other bytes are never written."""
    case = target.case([700, 65])
    expected, _ = target.check(case)
    kv = case.kv.view(torch.uint8)
    skipped = 2**32 // kv[0].numel() + 1000
    if torch.cuda.mem_get_info()[0] < 6 * 2**30:
        pytest.skip("needs 6 GiB of free GPU memory")

    def moved(tensor, by):
        far = tensor.new_empty((by + len(tensor), *tensor.shape[1:]))
        far[by:] = tensor
        return far

    scale = case.kv_scale
    if target.kv_format == "mxfp4":
        scale = moved(scale.view(torch.uint8), skipped * kv.size(1))
    first, second = case.index
    index = (first + skipped, second) if case.paged else (first, second + skipped)
    out, _ = target.run(replace(case, kv=moved(kv, skipped).view(case.kv.dtype), kv_scale=scale, index=index))
    del scale
    torch.cuda.empty_cache()  # parallel workers share the GPU
    torch.testing.assert_close(out, expected, atol=0.02, rtol=0.02)


@on_gpu_only
def test_a_warm_call_neither_syncs_nor_copies_the_cache(target):
    case = target.case([target.long] * 4, margin=2**19 // (PAGE_SIZE if target.layout == "paged" else 2))
    target.run(case)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        case.call(**target.options)
        with pytest.raises(ValueError, match="kv_scale"):
            case.call(**target.options, kv_scale=case.q)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before < case.kv.nbytes / 2


@on_gpu_only
def test_graphs_replay_side_by_side_with_new_lengths(target):
    cases = [target.case([target.long, 900, 70], seed=seed) for seed in range(2)]
    target.run(cases[0])
    graphs, results = [torch.cuda.CUDAGraph() for _ in cases], []
    for graph, case in zip(graphs, cases, strict=True):
        with torch.cuda.graph(graph):
            results.append(target.run(case))
    streams = [torch.cuda.Stream() for _ in cases]
    for lengths in ([target.long, 900, 70], [17, 0, 64], [4000, 333, 1]):
        for case in cases:
            case.index[1].copy_(torch.tensor(lengths) if case.paged else torch.tensor([3, *lengths]).cumsum(0))
        torch.cuda.synchronize()
        for graph, stream in [*zip(graphs, streams, strict=True)] * 5:
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        for case, result in zip(cases, results, strict=True):
            assert_correct(case, *result)


@on_gpu_only
def test_calls_in_flight_on_two_streams(target):
    cases = [target.case([4 * target.long, 900], seed=seed) for seed in range(2)]
    expected = [target.check(case)[0] for case in cases]
    streams, results = [torch.cuda.Stream() for _ in cases], [[], []]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)  # cycles; calls queue up behind it, and then overlap
    for _ in range(50):
        for case, stream, outs in zip(cases, streams, results, strict=True):
            with torch.cuda.stream(stream):
                outs.append(case.call(**target.options))
    torch.cuda.synchronize()
    assert all(same_bits(out, wanted) for outs, wanted in zip(results, expected, strict=True) for out in outs)


@pytest.mark.parametrize("target", targets("torch", PAIRS[2:3]) + GPU_TARGETS, indirect=True)
def test_calls_from_two_threads(target):
    cases = [target.case([900, 70], seed=seed) for seed in range(2)]
    expected = [target.check(case)[0] for case in cases]
    results = [[], []]

    def work(case, outs):
        outs += [case.call(**target.options) for _ in range(20)]

    threads = [threading.Thread(target=work, args=pair) for pair in zip(cases, results, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for outs, wanted in zip(results, expected, strict=True):
        torch.testing.assert_close(torch.stack(outs), wanted.expand(20, *wanted.shape))


@pytest.mark.gpu
def test_a_device_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for device in ("cuda:0", "cuda:1"):
        case = make_case([3000, 70], device=device)
        assert_correct(case, *case.run())
    assert torch.cuda.current_device() == 0


def test_the_oracle_agrees_with_torch_attention():
    for quantize, kv_format in ((quantize_fp8, "fp8"), (quantize_mxfp4, "mxfp4")):
        case = make_case([50], q_lens=3, heads=2, kv_format=kv_format, margin=0)
        original = torch.randn(50, 1, 576)
        case.kv, case.kv_scale = quantize(original)
        keys = stored_keys(case, case.slots(0))
        assert (keys - original[:, 0]).norm() < 0.13 * original.norm()
        visible = torch.ones(3, 50, dtype=torch.bool).tril(47)
        q, keys = case.q.double().transpose(0, 1), keys.expand(2, -1, -1)
        expected = torch.nn.functional.scaled_dot_product_attention(q, keys, keys[..., :512], visible)
        torch.testing.assert_close(exact(case)[0], expected.transpose(0, 1))
