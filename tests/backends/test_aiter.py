"""The aiter backend and the choice among backends: against the double, and against the real aiter on AMD GPUs."""

import math
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import aiter_double
import pytest
import torch
from cases import assert_correct, make_case, same_bits, stored_keys
from torch.utils._python_dispatch import TorchDispatchMode

import configs
import submission
from mixed_mla import AiterPersistentRow, AiterSplitRow, CDNA4Row, HopperRow, TorchRow, TritonRow
from mixed_mla.api import arguments, competition
from mixed_mla.backends import aiter_backend
from mixed_mla.device import KNOWN_DEVICES, DeviceInfo, describe_device
from mixed_mla.heuristics.aiter import default_aiter_row
from mixed_mla.problem import Shape
from mixed_mla.runtime import dispatch

ROWS = [
    AiterPersistentRow(),
    AiterPersistentRow(q_format="fp8"),
    AiterPersistentRow(q_format="fp8", splits=1),
    AiterPersistentRow(fast_mode=False),
    AiterPersistentRow(fast_mode=False, splits=1),
    AiterPersistentRow(kv_format="bf16"),
    AiterSplitRow(splits=16),
    AiterSplitRow(splits=2, kv_format="bf16"),
]
UNSPLIT = ROWS[4]  # aiter then writes the whole output itself


@pytest.fixture
def double(request, monkeypatch, device):
    """The double, on a pretended MI355X. With an NVIDIA GPU, our Triton launches around it are real."""
    if torch.version.hip:
        pytest.skip("the double would clash with a real aiter")
    pytest.importorskip("triton")
    for module in (arguments, competition):
        monkeypatch.setattr(
            module,
            "describe_device",
            lambda _: DeviceInfo("AMD Instinct MI355X", "gfx950", aiter_double.CUS, 160 * 1024),
        )
    if device == "cuda":
        from mixed_mla.backends import triton_backend

        real, bind = describe_device(torch.device(device)), triton_backend.bind_triton
        monkeypatch.setattr(
            triton_backend, "bind_triton", lambda problem, *row, **how: bind(replace(problem, device=real), *row, **how)
        )
    dispatch._log_fallback.cache_clear()
    yield aiter_double.install(getattr(request, "param", "pinned"))
    aiter_double.uninstall()


def uniform_case(kv_lens, device, kv_format="fp8", q_gain=1, **options):
    """Tensors that have the shapes of a uniform batch, whatever the lengths."""
    return make_case(kv_lens, kv_format=kv_format, device=device, margin=0, q_gain=q_gain, **options)


def run_python(script, **variables):
    root = Path(__file__).parents[2]
    return subprocess.check_output([sys.executable, "-c", script], cwd=root, env=os.environ | variables, text=True)


def check_row_on(case, row):
    out = submission.run_row(case.competition_data(), row)
    assert_correct(case, out, bound=row.error_bound)
    return out


@pytest.mark.parametrize("double", ["pinned", "newest"], indirect=True)
@pytest.mark.parametrize("row", ROWS, ids=str)
def test_every_mode_with_both_signatures(double, row, device):
    check_row_on(uniform_case([400] * 3, device, row.kv_format), row)
    assert double.launches == (["stage1"] if isinstance(row, AiterSplitRow) else ["plan", "stage1"])


@pytest.mark.parametrize(
    ("row", "kv_lens", "counts"),
    [
        (AiterPersistentRow(), [1500] * 3, [2, 2, 2]),
        (AiterPersistentRow(), [400] * 5, [0, 2, 2, 0, 0]),
        (AiterSplitRow(splits=7), [900] * 2, [7, 7]),
        (AiterSplitRow(splits=9), [1200], [9]),
        (AiterSplitRow(splits=70), [9000], [70]),
    ],
)
def test_the_guard_combines_any_number_of_partials(double, row, kv_lens, counts, device):
    check_row_on(uniform_case(kv_lens, device, q_gain=1.5), row)
    [plan] = aiter_backend._aiter_plans.values()
    assert plan.spans[:, 1].tolist() == counts


def test_the_heuristic_gives_the_shipped_rows():
    for key, row in configs.TABLES["MI355X"].items():
        assert default_aiter_row("fp8", Shape(*key), KNOWN_DEVICES["gfx950"]) == row


@pytest.mark.parametrize("kv_lens", [[1000, 1048], [0, 2048], [2047, 1]])
def test_a_cached_plan_never_answers_for_other_lengths(double, kv_lens, device):
    check_row_on(uniform_case([1024, 1024], device), ROWS[0])
    check_row_on(uniform_case(kv_lens, device, seed=1), ROWS[0])
    assert double.launches.count("plan") == 1


def test_uneven_queries_in_tensors_of_uniform_shape(double, device):
    check_row_on(uniform_case([256, 256], device, q_lens=[2, 0]), ROWS[0])
    assert "stage1" in double.launches


def test_the_double_is_misled_by_a_stale_plan_and_refuses_swapped_buffers(double, device, monkeypatch):
    monkeypatch.setattr("mixed_mla.backends.triton_backend.bind_triton", lambda *_, **__: lambda *_: None)
    check_row_on(uniform_case([300, 300], device), UNSPLIT)
    with pytest.raises(AssertionError, match="are off by"):
        check_row_on(uniform_case([280, 320], device), UNSPLIT)
    planned = vars(dict(double.calls)["get_mla_metadata_v1"])
    swapped = {**planned, "work_indptr": planned["work_info_set"], "work_info_set": planned["work_indptr"]}
    with pytest.raises(RuntimeError, match="work_info_set"):
        sys.modules["aiter"].get_mla_metadata_v1(**swapped)


@pytest.mark.parametrize("row", [ROWS[0], ROWS[1], ROWS[6]], ids=str)
def test_one_token_decides_the_output(double, row, device):
    case = uniform_case([512], device)
    positions = [0, 511, 127, 128, 255, 256, 383, 384] * 2
    keys = stored_keys(case, positions)
    for sign in (1, -1):
        case.q[0] = sign * keys
        out = submission.run_row(case.competition_data(), row)
        torch.testing.assert_close(out[0].double(), sign * keys[:, :512], atol=0.002, rtol=0.01)
        case.kv.view(torch.uint8)[positions[:8]] ^= 0x80


def test_each_call_scales_its_own_q_and_returns_its_own_tensor(double, device):
    cases = [uniform_case([256], device, q_gain=gain, kv_gain=1 / (gain or 1)) for gain in (1, 1e6, 1e-6, 0)]
    outs = [submission.run_row(case.competition_data(), ROWS[1]) for case in cases]
    for case, out in zip(cases, outs, strict=True):
        assert_correct(case, out, bound=0.05)


@pytest.mark.parametrize("batch", [1, 7, 8, 20])
def test_the_q_quantiser(batch, device):
    quantize_q = pytest.importorskip("mixed_mla.kernels.quantize_q")
    q = torch.randn(batch, 16, 576, device=device).bfloat16()
    q[-1, -1, -1], q[0, 0, 0], q[0, 0, 1] = -9, math.nan, math.inf
    values, scale = quantize_q.quantize_queries(q, torch.float8_e4m3fn)
    assert scale.item() == pytest.approx(9 / 448)
    assert (values.float() * scale - q).flatten()[2:].norm() < 0.03 * math.sqrt(q.numel())
    assert device == "cpu" or values.float()[0, 0, :2].isnan().all()  # the interpreter's cast loses NaN


@pytest.mark.parametrize("arch, fp8", [("gfx950", "*fp8e4nv"), ("gfx942", "*fp8e4b8")])
def test_the_q_quantiser_compiles_for_amd(arch, fp8):
    """A process each: after gfx950, Triton 3.6 aborts on gfx942's cast to FP8."""
    pytest.importorskip("triton")
    script = f"""
import triton
from triton.backends.compiler import GPUTarget
from mixed_mla.kernels.quantize_q import _Q_BLOCK, q_peaks_kernel, q_to_fp8_kernel

types = dict(q_ptr="*bf16", peaks_ptr="*bf16", values_ptr="{fp8}", scale_ptr="*fp32", largest="fp32", BLOCK="constexpr")
for kernel in (q_peaks_kernel, q_to_fp8_kernel):
    signature = {{name: types.get(name, "i32") for name in kernel.arg_names}}
    aligned = {{(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind[0] in "*i"}}
    source = triton.compiler.ASTSource(kernel, signature, dict(BLOCK=_Q_BLOCK), aligned)
    print(triton.compile(source, target=GPUTarget("hip", "{arch}", 64)).asm["amdgcn"])
"""
    assembly = run_python(script, TRITON_INTERPRET="0")
    assert assembly.count(".vgpr_spill_count: 0") == 2 and "load_dwordx4" in assembly


@pytest.mark.parametrize(
    "row, batch, expected",
    [
        (ROWS[0], 8, ["stage1", "guard"]),
        (ROWS[1], 4, ["q_to_fp8_kernel", "stage1", "guard"]),
        (ROWS[1], 8, ["q_peaks_kernel", "q_to_fp8_kernel", "stage1", "guard"]),
        (ROWS[6], 4, ["q_to_fp8_kernel", "stage1", "guard"]),
    ],
)
def test_a_warm_call_makes_these_launches_and_no_sync(double, row, batch, expected, device, monkeypatch):
    from mixed_mla.kernels import quantize_q

    launches, torch_ops = [], set()

    def recorder(name):
        return lambda *args, **options: launches.append(name)

    class RecordTorch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            torch_ops.add(op.overloadpacket.__name__)
            return op(*args, **(kwargs or {}))

    calls = aiter_backend._aiter_calls()._replace(stage1=recorder("stage1"))
    data = uniform_case([256] * batch, device).competition_data()
    with monkeypatch.context() as patch:
        patch.setattr(aiter_backend, "_aiter_calls", lambda: calls)
        patch.setattr("mixed_mla.backends.triton_backend.bind_triton", lambda *_, **__: recorder("guard"))
        for name in ("q_peaks_kernel", "q_to_fp8_kernel"):
            patch.setattr(quantize_q, name, {(blocks,): recorder(name) for blocks in range(17)})
        submission.run_row(data, row)
        launches.clear()
        patch.setattr(competition, "_prepare_competition", None)
        with RecordTorch():
            submission.run_row(data, row)
    assert launches == expected and double.launches.count("plan") <= 1
    assert torch_ops <= {"new_empty", "view", "as_strided", "detach"}


def test_plans_past_the_room_for_them_are_made_on_each_call(double, device, monkeypatch):
    submission.run_row(uniform_case([256], device).competition_data(), ROWS[0])
    [plan] = aiter_backend._aiter_plans.values()
    monkeypatch.setattr(aiter_backend, "_AITER_KEPT_BYTES", 2 * plan.nbytes)
    for kv_len, plans_made in ((257, 2), (256, 2), (258, 3), (258, 4), (257, 4)):
        check_row_on(uniform_case([kv_len], device), ROWS[0])
        assert double.launches.count("plan") == plans_made


@pytest.mark.parametrize(
    "kv_lens, options",
    [
        ([100, 100], {}),
        ([300, 301], {}),
        ([], {}),
        ([300], {"heads": 8}),
        ([300], {"q_lens": 2}),
        ([300], {"q_dtype": torch.float16}),
        ([300], {"kv_dtype": torch.float8_e4m3fnuz}),
        ([300], {"kv_format": "mxfp4"}),
    ],
)
def test_other_input_falls_back_to_triton_unless_aiter_is_forced(double, kv_lens, options, device, monkeypatch, caplog):
    case = uniform_case(kv_lens, device, **options)
    monkeypatch.setattr(submission, "KV_FORMAT", case.kv_format)
    assert [submission.choose_row(case.competition_data()).backend for _ in range(2)] == ["triton"] * 2
    assert len(caplog.messages) == 1 and "using triton instead of aiter (it " in caplog.text
    monkeypatch.setattr(submission, "BACKEND", "aiter")
    with pytest.raises(ValueError, match="the aiter backend was forced"):
        submission.custom_kernel(case.competition_data())


def test_absent_backends_fall_back_in_order(double, device, monkeypatch, caplog):
    case = uniform_case([256], device)
    assert submission.choose_row(case.competition_data()).backend == "aiter"
    aiter_double.uninstall()
    assert submission.choose_row(case.competition_data()).backend == "triton"
    monkeypatch.setitem(sys.modules, "mixed_mla.backends.triton_backend", None)
    assert_correct(case, submission.custom_kernel(case.competition_data()))
    assert len(caplog.messages) == 2 and "using torch instead of aiter (aiter cannot be" in caplog.messages[1]


def test_the_library_works_without_triton():
    script = "import sys; sys.modules['triton'] = None; import submission, reference; "
    script += "data = reference.generate_input(2, 1, 64, 0); print(submission.custom_kernel(data).shape)"
    assert "[2, 16, 512]" in run_python(script)


def test_a_backend_that_fails_while_running_raises(double, device, monkeypatch):
    case = uniform_case([256], device)
    with monkeypatch.context() as patch:
        patch.setattr(double, "_lengths", lambda *args: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            submission.custom_kernel(case.competition_data())
    assert_correct(case, submission.custom_kernel(case.competition_data()), bound=0.05)


def test_the_table_decides_unless_overruled(double, device, monkeypatch):
    listed = AiterPersistentRow(splits=3)
    table = {(1, 256): listed, (1, 257): TorchRow(), (1, 258): HopperRow(programs=7)}
    monkeypatch.setitem(configs.TABLES, "MI355X", table)

    def chosen(kv_len, **options):
        return submission.choose_row(uniform_case([kv_len], device, **options).competition_data())

    assert (chosen(256), chosen(257)) == (listed, TorchRow())
    assert isinstance(chosen(257, heads=8), CDNA4Row)
    assert isinstance(chosen(258, kv_dtype=torch.float8_e4m3fnuz), TritonRow)
    monkeypatch.setattr(submission, "BACKEND", "aiter")
    assert chosen(256) == listed and chosen(257).backend == "aiter"
    monkeypatch.setattr(submission, "KV_FORMAT", "bf16")
    assert chosen(256, kv_format="bf16") == AiterPersistentRow(kv_format="bf16")
    monkeypatch.setattr(submission, "BACKEND", "cuda")
    with pytest.raises(ValueError, match="^BACKEND must be"):
        chosen(256)


@pytest.mark.parametrize("hint", [0, 7, 10**6])
def test_custom_kernel_takes_config_lengths_as_hints(hint, device):
    case = make_case([700, 0, 90], [1, 3, 2], heads=5, device=device)
    *tensors, config = case.competition_data()
    assert_correct(case, submission.custom_kernel((*tensors, {**config, "kv_seq_len": hint})))


def test_the_library_takes_an_aiter_row_but_not_for_lse(double, device):
    case = replace(uniform_case([256], device), sm_scale=0.03)
    assert same_bits(case.call(row=ROWS[0]), check_row_on(case, ROWS[0]))
    with pytest.raises(ValueError, match="no LSE"):
        case.run(ROWS[0])
    with pytest.raises(ValueError, match="no sinks"):
        case.call(row=ROWS[0], sinks=torch.zeros(16, device=device))


def test_aiter_takes_a_number_as_the_scale_and_a_cache_as_bytes(double, device, monkeypatch):
    """Without the guard, so that the answer is aiter's own."""
    monkeypatch.setattr("mixed_mla.backends.triton_backend.triton_unsupported_reason", lambda *_: None)
    monkeypatch.setattr("mixed_mla.backends.triton_backend.bind_triton", lambda *_, **__: lambda *_: None)
    case = uniform_case([256], device, float_scales=True, kv_dtype=torch.uint8)
    for _ in ("cold", "warm"):
        assert_correct(case, case.call(row=UNSPLIT, kv=case.kv[:, 0]))
    assert double.launches.count("stage1") == 2


@pytest.fixture
def real_aiter():
    if not torch.version.hip:
        pytest.skip("needs an AMD GPU with aiter")
    if isinstance(absence := aiter_backend._aiter_calls(), str):
        pytest.skip(absence)


@pytest.mark.gpu
@pytest.mark.parametrize("row", ROWS, ids=str)
def test_real_aiter_in_every_mode(real_aiter, row):
    for kv_lens in ([256], [1024, 1024], [1000, 1048], [0, 2048], [777] * 33):
        check_row_on(uniform_case(kv_lens, "cuda", row.kv_format), row)


@pytest.mark.gpu
@pytest.mark.parametrize("batch, kv_len", configs.TABLES["MI355X"])
def test_real_aiter_on_the_shipped_rows(real_aiter, batch, kv_len):
    check_row_on(uniform_case([kv_len] * batch, "cuda"), configs.TABLES["MI355X"][batch, kv_len])
