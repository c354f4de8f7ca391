"""Instructions that only read and write a thread's registers. Every register is an array of uint64, one for each
thread."""

import functools
import operator

import numpy as np
import torch

U64 = np.uint64
_E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
_TORCH_TYPES = {"bf16": (torch.bfloat16, torch.uint16), "e4m3": (torch.float8_e4m3fn, torch.uint8)}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_COMPARISONS |= {"lo": operator.lt, "ls": operator.le, "hi": operator.gt, "hs": operator.ge}
_OPERATIONS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "fma": lambda a, b, c: a.astype(np.float64) * b + c,
    "div": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "min": np.fmin,
    "max": np.fmax,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "neg": operator.neg,
    "popc": np.bitwise_count,
    "abs": np.abs,
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
}


@functools.cache
def bits_of(kind):
    return {"pred": 1, "e4m3": 8}.get(kind) or int(kind.lstrip("bfsu"))


def decode(raw, kind):
    if kind == "pred":
        return raw & U64(1) != 0
    if kind == "e4m3":
        return _E4M3[raw.astype(np.uint8)]
    if kind == "bf16":
        return (raw.astype(np.uint32) << 16).view(np.float32)
    size = bits_of(kind) // 8
    typed = raw.astype(f"u{size}").view({"b": "u", "s": "i"}.get(kind[0], kind[0]) + str(size))
    return typed.astype(np.float32) if kind == "f16" else typed


def encode(values, kind):
    if kind in _TORCH_TYPES:
        narrow, word = _TORCH_TYPES[kind]
        values = np.clip(values, -448, 448) if kind == "e4m3" else values
        return torch.from_numpy(values.astype(np.float32)).to(narrow).view(word).numpy().astype(U64)
    if kind == "pred":
        return values.astype(U64)
    size = bits_of(kind) // 8
    return (values.astype(f"f{size}").view(f"u{size}") if kind[0] == "f" else values.astype(f"u{size}")).astype(U64)


def _halves(raw, kind):
    """The low and the high one of a packed pair, such as f16x2."""
    return [decode(raw >> U64(shift), kind[:-2]) for shift in (0, bits_of(kind[:-2]))]


def _pack(halves, kind):
    return encode(halves[0], kind[:-2]) | encode(halves[1], kind[:-2]) << U64(bits_of(kind[:-2]))


def _convert(modifiers, sources):
    target, source = modifiers[-2:]
    if target.endswith("x2"):
        return _pack(
            _halves(sources[0], source) if len(sources) == 1 else [decode(x, source) for x in sources[::-1]], target
        )
    return encode(decode(sources[0], source), target)


def _compare(modifiers, sources):
    test, (a, b) = modifiers[0], (decode(x, modifiers[-1]) for x in sources)
    unordered = (a != a) | (b != b)
    if test in ("nan", "num"):
        return unordered == (test == "nan")
    result = _COMPARISONS[test[:2]](a, b)
    return result | unordered if test.endswith("u") else result & ~unordered


def _permute(sources):
    both, result = sources[0] & U64(0xFFFFFFFF) | sources[1] << U64(32), 0
    for place in range(4):
        selector = sources[2] >> U64(4 * place)
        byte = both >> (selector & U64(7)) * U64(8) & U64(255)
        result = result | np.where(selector & U64(8), (byte >> U64(7)) * U64(255), byte) << U64(8 * place)
    return result


def _multiply_wide(name, modifiers, sources):
    kind = modifiers[-1]
    a, b = (
        decode(x, kind).astype(object if bits_of(kind) == 64 else kind[0].replace("s", "i") + "8") for x in sources[:2]
    )
    if "hi" in modifiers:
        product = a * b >> bits_of(kind)
        product = product % 2**64 if product.dtype == object else product
    else:
        product, kind = a * b, f"u{2 * bits_of(kind)}"
    return encode(product.astype(U64) + (sources[2] if name == "mad" else U64(0)), kind)


def _shift(name, kind, sources):
    wide = decode(sources[0], kind).astype(np.int64 if kind[0] == "s" else U64)
    count = decode(sources[1], "u32").astype(wide.dtype)
    return encode(wide << count if name == "shl" else wide >> count, kind)


def compute(name, modifiers, sources):
    """The result, from the raw sources."""
    kind = modifiers[-1]
    if name == "cvt":
        return _convert(modifiers, sources)
    if name == "setp":
        return _compare(modifiers, sources).astype(U64)
    if name == "selp":
        return np.where(sources[2] & U64(1), sources[0], sources[1])
    if name == "prmt":
        return _permute(sources)
    if name in ("shl", "shr"):
        return _shift(name, kind, sources)
    if name == "shf":
        both, count = sources[0] & U64(0xFFFFFFFF) | sources[1] << U64(32), sources[2] & U64(31)
        return encode(both << count >> U64(32) if "l" in modifiers else both >> count, "u32")
    if name == "bfe":
        position, length = sources[1] & U64(255), sources[2] & U64(255)
        at_top = decode(sources[0] << U64(64) - position - length, kind[0] + "64")
        return encode(at_top >> (U64(64) - length).astype(at_top.dtype), kind)
    if name == "bfi":
        field = (U64(1) << sources[3]) - U64(1) << sources[2]
        return encode(sources[1] & ~field | sources[0] << sources[2] & field, kind)
    if "wide" in modifiers or "hi" in modifiers:
        return _multiply_wide(name, modifiers, sources)
    if kind.endswith("x2"):
        halves = zip(*(_halves(x, kind) for x in sources), strict=True)
        return _pack([_OPERATIONS[name](*(np.abs(half) if "abs" in modifiers else half)) for half in halves], kind)
    return encode(_OPERATIONS[name](*(decode(x, kind) for x in sources)), kind)
