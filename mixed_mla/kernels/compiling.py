"""Compiles a Variant. Signatures are explicit, so no GPU is needed and no run-time value causes a recompilation."""

import ast
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.jit import JITCallable

from mixed_mla.kernels.common.params import KernelParams
from mixed_mla.kernels.common.variant import Variant


def _parameter_types(variant: Variant) -> dict[str, tuple[str, int]]:
    """Each field's type, and a number that divides it (for a pointer, in bytes). The fields not listed are int32."""
    q_type, q_multiple = ("*u8", 16) if variant.q_type == "e4m3fn" else (f"*{variant.q_type}", 8)
    q_strides = [
        f"{part}_{axis}" for part in ("q", "q_rope") for axis in ("sequence_skip", "token_stride", "head_stride")
    ]
    indices = ("qo_indptr", "kv_indptr", "kv_lens", "kv_indices")
    return {
        **dict.fromkeys(["q", "q_rope"], (q_type, 16)),
        **dict.fromkeys(["kv", "kv_rope", "workspace"], ("*u8", 16)),
        **dict.fromkeys(["q_scale", "sinks", "lse"], ("*fp32", 4)),
        **{name: ("*" + (getattr(variant, f"{name}_type") or "i32"), 4) for name in indices},
        **dict.fromkeys(q_strides, ("i64", q_multiple)),
        **dict.fromkeys(["page_stride", "rope_page_stride"], ("i64", 16)),
        **dict.fromkeys(["token_stride", "rope_token_stride"], ("i32", 16)),
        **dict.fromkeys(["score_scale", "value_scale"], ("fp32", 1)),
        "kv_scale": ("*fp32", 4) if variant.kv_format == "fp8" else ("*u8", variant.scale_alignment),
        "out": (f"*{variant.out_type}", 16),
        "q_rope_offset": ("i32", q_multiple),
        "scale_stride": ("i64", variant.scale_alignment),
        **dict.fromkeys(["indices_stride", "by_heads", "by_pass_rows", "by_programs", "by_uniform_pitch"], ("i64", 1)),
    }


def target_of(arch: str) -> GPUTarget:
    if arch.startswith("gfx"):
        return GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32)
    return GPUTarget("cuda", int(arch.removeprefix("sm")), 32)


_hashed: set[int] = set()


def _hash_callees_first(function: Any) -> None:
    """In any other order, Triton 3.6's key depends on what the process hashed before, and misses the disk cache."""
    _hashed.add(id(function))
    scope = function.get_capture_scope()
    for node in ast.walk(function.parse()):
        callee = scope.get(node.id) if isinstance(node, ast.Name) else None
        if isinstance(callee, JITCallable) and id(callee) not in _hashed:
            _hash_callees_first(callee)
    _ = function.cache_key  # computed and kept when first read


def compile_variant(variant: Variant) -> CompiledKernel:
    kernel, listed = variant.kernel(), _parameter_types(variant)
    _hash_callees_first(kernel)
    types = [listed.get(name, ("i32", 1)) for name in KernelParams._fields]
    divisors: dict[tuple[int, ...], int] = {(0, i): divisor for i, (_, divisor) in enumerate(types)}
    divisors |= {(i,): 16 for i, name in enumerate(variant.more_arguments.values(), 2) if name[0] == "*"}
    source_type = ASTSource
    if kernel.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource  # Gluon has no public way to give a signature

        source_type = GluonASTSource
    source = source_type(
        kernel,
        signature={"params": KernelParams(*(name for name, _ in types)), "V": "constexpr", **variant.more_arguments},
        constexprs={"V": variant},
        attrs={path: [["tt.divisibility", divisor]] for path, divisor in divisors.items() if divisor > 1},
    )
    options = {"enable_fp_fusion": True, **variant.compile_options()}  # Triton 3.9 warns that this default will go
    return triton.compile(source, target=target_of(variant.arch), options=options)
