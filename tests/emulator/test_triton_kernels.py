"""Other people's kernels and host code. Triton's layouts are tested on hardware, so right answers confirm ours."""

import math
import sys

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mixed_mla_cli.emulator import EmulationError, UnknownInstruction, emulating

pytestmark = pytest.mark.compiled

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def block(kind, rows, depth):
    """Stored values and scales, and what they stand for."""
    scales = torch.randint(124, 130, (rows, depth // 32), dtype=torch.uint8)
    if kind == "e2m1":
        stored = torch.randint(0, 256, (rows, depth // 2), dtype=torch.uint8)
        values = FP4[torch.stack([stored % 16, stored // 16], -1).flatten(1).long()]
    else:
        values = stored = torch.randn(rows, depth).to(torch.float8_e4m3fn)
    return stored, scales, values.double() * 2.0 ** (scales.double() - 127).repeat_interleave(32, 1)


@triton.jit
def tile(pointer, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    return pointer + tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def scaled_product(a, a_scales, b, b_scales, out, A: tl.constexpr, B: tl.constexpr, M: tl.constexpr, K: tl.constexpr):
    left = tl.load(tile(a, M, K // 2 if A == "e2m1" else K))
    right = tl.load(tile(b, M, K // 2 if B == "e2m1" else K)).T
    product = tl.dot_scaled(left, tl.load(tile(a_scales, M, K // 32)), A, right, tl.load(tile(b_scales, M, K // 32)), B)
    tl.store(tile(out, M, M), product)


@pytest.mark.parametrize(
    ("a_kind", "b_kind", "size"), [("e4m3", "e2m1", 16), ("e2m1", "e4m3", 32), ("e4m3", "e4m3", 16)]
)
def test_scaled_mfma(a_kind, b_kind, size):
    (*a, left), (*b, right) = block(a_kind, 64, 256), block(b_kind, 64, 256)
    with emulating("gfx950") as gpu:
        out = torch.empty(64, 64)
        scaled_product[(1,)](*a, *b, out, a_kind, b_kind, 64, 256, matrix_instr_nonkdim=size)
    assert gpu.launches[0].instructions(f"v_mfma_scale_f32_{size}x{size}").all() and not gpu.hazards
    torch.testing.assert_close(out.double(), left @ right.T, atol=0.01, rtol=1e-5)


@triton.jit
def looped_product(a, b, out, steps, M: tl.constexpr):
    total = tl.zeros((M, M), tl.float32)
    for step in range(steps):
        total = tl.dot(tl.load(tile(a + step * M * M, M, M)), tl.load(tile(b + step * M * M, M, M)), total)
    tl.store(tile(out, M, M), total)


@pytest.mark.parametrize(
    ("dtype", "expected_opcode"),
    [(torch.float16, "ds_read_b64_tr_b16"), (torch.float8_e4m3fn, "ds_read_b64_tr_b8"), (torch.float32, "v_mfma")],
)
def test_products_with_transposing_reads(dtype, expected_opcode):
    a, b = torch.randn(2, 5, 64, 64).to(dtype)
    with emulating("gfx950") as gpu:
        out = torch.empty(64, 64)
        looped_product[(1,)](a, b, out, 5, 64)
    assert gpu.launches[0].instructions(expected_opcode).all() and not gpu.hazards
    torch.testing.assert_close(out.double(), (a.double() @ b.double()).sum(0), atol=1e-4, rtol=1e-5)


@gluon.jit
def copy_through_lds(source, out, WAITS: gl.constexpr):
    """Each wave reads what another loaded."""
    wide: gl.constexpr = gl.BlockedLayout([4], [64], [4], [0])
    narrow: gl.constexpr = gl.BlockedLayout([1], [64], [4], [0])
    lds = gl.allocate_shared_memory(gl.float32, [1024], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    gl.amd.cdna4.async_copy.buffer_load_to_shared(lds, source, gl.arange(0, 1024, wide))
    gl.amd.cdna4.async_copy.commit_group()
    if WAITS:
        gl.amd.cdna4.async_copy.wait_group(0)
    gl.store(out + gl.arange(0, 1024, narrow), gl.amd.cdna4.async_copy.load_shared_relaxed(lds, narrow))


@pytest.mark.parametrize("waits", [True, False])
def test_gluon_loads_into_lds(waits):
    source, out = torch.randn(2, 1024)
    with emulating("gfx950") as gpu:
        copy_through_lds[(1,)](source, out, waits)
    assert torch.equal(out, source) and bool(gpu.hazards) != waits


@triton.jit
def assorted(x, out, total, count, BLOCK: tl.constexpr):
    offs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offs, offs < count, other=1.0).to(tl.float32)
    result = tl.sigmoid(values) + tl.log(tl.abs(values) + 1) * tl.sqrt(values * values + 2) + tl.erf(values)
    result += tl.cumsum(values, 0) + tl.sort(values) + tl.argmax(values, 0) + (offs.to(tl.int64) * 7919 // count % 13)
    tl.store(out + offs, result, offs < count)
    tl.atomic_add(total, tl.num_programs(0) + tl.max(values))


def test_assorted_arithmetic():
    x = torch.randn(3, 256).half()
    with emulating("gfx950") as gpu:
        out, total = torch.empty(3, 256), torch.zeros(1)
        assorted[(3,)](x, out, total, 768, 256)
    x, offs = x.float(), torch.arange(768).view(3, 256)
    expected = x.sigmoid() + (x.abs() + 1).log() * (x * x + 2).sqrt() + x.erf() + x.cumsum(1) + x.sort().values
    torch.testing.assert_close(
        out, expected + x.argmax(1, keepdim=True) + offs * 7919 // 768 % 13, atol=1e-4, rtol=1e-5
    )
    assert total.item() == pytest.approx(9 + x.amax(1).sum().item()) and not gpu.hazards


@triton.jit
def increment(x, out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), tl.load(x + tl.arange(0, BLOCK)) + 1)


def test_host_code_finds_an_mi355x_and_leaves_no_trace():
    with emulating("gfx950"):
        x = torch.arange(64, device="cuda").to("cuda:0", torch.float32).cuda()
        assert x.is_cuda and torch.cuda.is_available() and torch.version.hip
        with torch.cuda.device(x.device):
            properties = torch.cuda.get_device_properties(x.device)
        assert (properties.multi_processor_count, properties.gcnArchName[:6]) == (256, "gfx950")
        out = torch.empty(65, device=x.device)
        triton.autotune([triton.Config({"BLOCK": size}) for size in (64, 32)], key=[])(increment)[(1,)](x, out)
        torch.cuda.synchronize()
    assert out[:64].tolist() == list(range(1, 65)) and math.isnan(out[64])
    assert x.is_cpu and not torch.version.hip and "aiter" not in sys.modules


def test_kernels_inside_a_custom_operator_are_emulated():
    @torch.library.custom_op("emulator_test::increment", mutates_args=(), device_types="cuda")
    def operator(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty(64, device="cuda")
        increment[(1,)](x, out, 64)
        return out

    with emulating("gfx950") as gpu:
        assert torch.compile(operator)(torch.zeros(64)).tolist() == [1] * 64
    assert len(gpu.launches) == 1


def test_addresses_must_be_live_and_aligned_as_compiled():
    x, out = torch.zeros(2, 65)[0], torch.zeros(64)
    taken_earlier = out.data_ptr()
    with emulating("gfx950") as gpu:
        run = increment.warmup(x, out, 64, grid=(1,))[1, 1, 1]
        run(x.data_ptr(), taken_earlier, 64)
        assert out.tolist() == [1] * 64 and not gpu.hazards
        run(x.data_ptr() + 4, out, 64)
        run(torch.zeros(64).data_ptr(), out, 64)
    assert [[str(hazard.kind) for hazard in launch.hazards] for launch in gpu.launches[1:]] == [
        ["misaligned argument"],
        ["out of bounds"],
    ]


@pytest.mark.parametrize(("line", "error"), [("s_imagined", UnknownInstruction), ("v_add_u32 v0", EmulationError)])
def test_host_code_cannot_hide_what_was_not_emulated(line, error):
    with (
        pytest.raises(error),
        emulating("gfx950", edit=lambda assembly: assembly.replace("s_endpgm", line)),
    ):
        try:
            increment[(1,)](torch.zeros(64), torch.zeros(64), 64)
        except Exception:
            pass


def test_graphs_and_the_interpreter_are_refused(monkeypatch):
    with pytest.raises(EmulationError, match="graph"), emulating("gfx950"):
        torch.cuda.CUDAGraph()
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(EmulationError, match="TRITON_INTERPRET"), emulating("gfx950"):
        pass
