"""Narrow floats against torch's, and MFMA against a product of matrices laid out element by element."""

import itertools

import numpy as np
import pytest
import torch
from snippets import WAVES, Waves

DTYPES = {"fp8": torch.float8_e4m3fn, "bf8": torch.float8_e5m2, "bf16": torch.bfloat16, "f16": torch.float16}
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
BITS = {"fp4": 4, "fp8": 8, "bf8": 8, "f16": 16, "bf16": 16, "f32": 32}


def random_words(*size):
    return np.random.default_rng(0).integers(0, 2**32, (*size, WAVES, 64)).astype(np.uint32)


def elements(words, kind):
    """The values in each register, low bits first, along a new last axis."""
    data = np.ascontiguousarray(words)[..., None].view(np.uint8)
    if kind == "fp4":
        return FP4[np.stack([data % 16, data // 16], -1).reshape(*words.shape, 8)]
    return torch.from_numpy(data).view(DTYPES.get(kind, torch.float32)).double().numpy()


def rounded(values, kind):
    return torch.from_numpy(values).float().to(DTYPES.get(kind, torch.float32)).double().numpy()


@pytest.mark.parametrize("result", ["bf16", "f16", "f32"])
@pytest.mark.parametrize(("source", "op_sel", "pair"), [("fp8", "0,0", 0), ("bf8", "1,0", 1), ("fp4", "0,1", 2)])
@pytest.mark.parametrize("scale", ["v3", "4.0"])
def test_scaled_upcasts(result, source, op_sel, pair, scale):
    waves = Waves()
    waves.v[2] = codes = random_words()
    exponents = np.random.default_rng(1).integers(-20, 20, (WAVES, 64))
    waves.v[3] = np.float32(-1.75 * 2.0**exponents).view(np.uint32)  # only the exponent counts
    target = "v[0:1]" if result == "f32" else "v0"
    waves.run(f"v_cvt_scalef32_pk_{result}_{source} {target}, v2, {scale} op_sel:[{op_sel},0]")
    got = np.concatenate(elements(waves.v[:2], result), -1)[..., :2]
    factors = 2.0 ** exponents[..., None] if scale == "v3" else 4
    np.testing.assert_array_equal(got, rounded(elements(codes, source)[..., 2 * pair : 2 * pair + 2] * factors, result))


def test_plain_upcasts_choose_their_bytes():
    waves = Waves()
    waves.v[3] = codes = random_words()
    waves.run("v_cvt_pk_f32_fp8_sdwa v[0:1], v3 src0_sel:WORD_1; v_cvt_f32_fp8_sdwa v2, v3 src0_sel:BYTE_1")
    np.testing.assert_array_equal(
        np.moveaxis(waves.v[:3].view(np.float32), 0, -1), elements(codes, "fp8")[..., [2, 3, 1]]
    )


@pytest.mark.parametrize("kind", DTYPES)
def test_downcasts_round_to_nearest_even(kind):
    """Few mantissa bits are set, so that many values are ties."""
    random, waves = np.random.default_rng(0), Waves()
    steps = 2 ** {"fp8": 5, "bf8": 4, "bf16": 9, "f16": 12}[kind]
    values = random.integers(-steps, steps, (2, WAVES, 64)) / steps * 2.0 ** random.integers(-16, 9, (2, WAVES, 64))
    waves.v[1:3] = np.float32(values).view(np.uint32)
    waves.run(f"v_cvt_pk_{kind}_f32 v0, v1, v2")
    np.testing.assert_array_equal(np.moveaxis(elements(waves.v[0], kind)[..., :2], -1, 0), rounded(values, kind))


@pytest.mark.parametrize(("mode", "expected"), [(0, [448, np.nan]), (1, [448, -448])])
def test_fp8_overflows_to_nan_unless_the_mode_saturates(mode, expected):
    waves = Waves()
    waves.v[0], waves.v[1:3] = 0x3840, np.float32([2 * 464, 2 * -465]).view(np.uint32)[:, None, None]
    waves.run(f"""s_setreg_imm32_b32 hwreg(HW_REG_MODE, 23, 1), {mode}
        v_cvt_scalef32_pk_fp8_f32 v0, v1, v2, 2.0 op_sel:[0,0,0,1]""")
    np.testing.assert_array_equal(elements(waves.v[0], "fp8")[0, 0], [2, 1, *expected])


def test_fp4_downcasts_saturate_and_fill_one_byte():
    waves = Waves()
    waves.v[0], waves.v[1:3] = 0, np.float32([2.5, -100]).view(np.uint32)[:, None, None]
    waves.run("v_cvt_scalef32_pk_fp4_f32 v0, v1, v2, 1.0 op_sel:[0,0,0,1]")
    assert elements(waves.v[0], "fp4")[0, 0].tolist() == [0, 0, 0, 0, 2, -6, 0, 0]


def factor(words, kind, size):
    """(waves, size, K) from (registers, waves, 64). A lane's runs along K are at most 16 bytes long."""
    values = np.concatenate(elements(words, kind), -1)
    run, groups = min(values.shape[-1], 128 // BITS[kind]), 64 // size
    matrix = np.empty((WAVES, size, groups * values.shape[-1]))
    for lane, n in itertools.product(range(64), range(values.shape[-1])):
        matrix[:, lane % size, (n // run * groups + lane // size) * run + n % run] = values[:, lane, n]
    return matrix


def finite_words(kind, registers, seed):
    random = np.random.default_rng(seed)
    if kind == "fp4":
        return random.integers(0, 2**32, (registers, WAVES, 64)).astype(np.uint32)
    values = torch.from_numpy(random.normal(size=(registers, WAVES, 64, 32 // BITS[kind])))
    return values.to(DTYPES.get(kind, torch.float32)).view(torch.uint8).numpy().view(np.uint32)[..., 0]


@pytest.mark.parametrize(
    ("size", "depth", "name", "kinds", "modifiers"),
    [
        (16, 32, "bf16", "bf16 bf16", ""),
        (16, 16, "bf16", "bf16 bf16", ""),
        (32, 16, "f16", "f16 f16", ""),
        (16, 4, "f32", "f32 f32", ""),
        (16, 32, "fp8_bf8", "fp8 bf8", ""),
        (16, 128, "f8f6f4", "fp8 fp8", ""),
        (16, 128, "f8f6f4", "fp4 bf8", "cbsz:4 blgp:1"),
        (16, 128, "f8f6f4", "fp8 fp4", ", v20, v21 op_sel:[1,0,0] op_sel_hi:[0,1,0] blgp:4"),
        (32, 64, "f8f6f4", "fp4 fp8", ", v20, v21 op_sel:[1,0,0] op_sel_hi:[0,1,0] cbsz:4"),
    ],
)
def test_mfma(size, depth, name, kinds, modifiers):
    waves, is_scaled, factors, operands = Waves(), modifiers.startswith(","), [], []
    scales = np.random.default_rng(2).integers(124, 131, (2, WAVES, 64, 4)).astype(np.uint8)
    waves.v[20:22] = scales.view(np.uint32)[..., 0]
    for n, kind in enumerate(kinds.split()):
        registers = size * depth * BITS[kind] // (64 * 32)
        waves.v[8 * n : 8 * n + registers] = words = finite_words(kind, registers, n)
        factors.append(factor(words, kind, size))
        operands.append(f"v[{8 * n}:{8 * n + registers - 1}]")
        for lane in range(64 * is_scaled):
            gain = 2.0 ** (scales[n, :, lane, n + 1, None] - 127.0)
            factors[n][:, lane % size, lane // size * 32 :][:, :32] *= gain
    outputs = size * size // 64
    waves.v[256 : 256 + outputs] = before = finite_words("f32", outputs, 3)
    accumulator = f"a[0:{outputs - 1}]"
    opcode = f"v_mfma{'_scale' * is_scaled}_f32_{size}x{size}x{depth}_{name}"
    waves.run(f"{opcode} {accumulator}, {', '.join(operands)}, {accumulator} {modifiers}")

    product, expected = np.einsum("wik,wjk->wij", *factors), before.view(np.float32).astype(np.float64)
    for register, lane in itertools.product(range(outputs), range(64)):
        row = 4 * (lane // 16) + register if size == 16 else 8 * (register // 4) + 4 * (lane // 32) + register % 4
        expected[register, :, lane] += product[:, row, lane % size]
    np.testing.assert_allclose(waves.v[256 : 256 + outputs].view(np.float32), expected, atol=1e-6 * abs(product).max())
