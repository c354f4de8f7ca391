"""Compiles a Variant. Signatures are explicit, so no GPU is needed and no run-time value causes a recompilation."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from mixed_mla.kernels.common.params import KernelParams, Variant
from mixed_mla.kernels.portable.loop import merge_kernel, portable_kernel


def kernel_of(variant: Variant) -> triton.JITFunction:
    if variant.kernel == "hopper":
        from mixed_mla.kernels.sm90.loop import hopper_kernel  # Gluon's interface changes between Triton releases

        return hopper_kernel
    return merge_kernel if variant.kernel == "merge" else portable_kernel


def _argument_types(variant: Variant) -> KernelParams:
    """Each field's type, and a number that divides it (for a pointer, in bytes)."""
    scale_alignment = 8 if variant.scales_aligned else 1
    indices, number = ("*i32", 4), ("i32", 1)
    return KernelParams(
        q=(f"*{variant.q_type}", 16),
        kv=("*u8", 16),
        kv_scale=("*u8", scale_alignment) if variant.cache == "mxfp4" else ("*fp32", 4),
        qo_indptr=indices,
        kv_index=indices,
        block_table=indices,
        out=(f"*{variant.q_type}", 16),
        lse=("*fp32", 4),
        parts=("*fp32", 16),
        stats=("*fp32", 16),
        counters=("*i32", 16),
        q_batch_stride=("i64", 8),
        q_token_stride=("i64", 8),
        q_head_stride=("i64", 8),
        page_stride=("i64", 16),
        token_stride=("i32", 16),
        scale_stride=("i64", scale_alignment),
        table_stride=("i64", 1),
        batch=number,
        heads=number,
        total_q=number,
        q_len=number,
        kv_len=number,
        capacity=number,
        uniform_units=number,
        uniform_pitch=number,
        uniform_share=number,
        wants_lse=number,
        sm_scale=("fp32", 1),
    )


def compile_variant(variant: Variant) -> CompiledKernel:
    options = {"num_warps": variant.warps, "num_stages": variant.stages}
    if variant.kernel == "portable" and variant.page_size:
        options["num_stages"] = 2 * variant.stages - 1  # Triton gives half of the steps ahead to the page ids
    if variant.arch.startswith("gfx"):
        target = GPUTarget("hip", variant.arch, 64 if variant.arch.startswith("gfx9") else 32)
        options["matrix_instr_nonkdim"] = 16
        # Only FP8 products on a small tile fit in half the registers, so that one program loads while another computes.
        is_small = variant.math == "fp8" and variant.rows * variant.tile <= 1024 and not variant.page_size
        options["waves_per_eu"] = 2 if is_small and variant.arch == "gfx950" else 0
    else:
        target = GPUTarget("cuda", int(variant.arch.removeprefix("sm")), 32)
    kernel, types = kernel_of(variant), _argument_types(variant)
    source_type = ASTSource
    if kernel.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource

        source_type = GluonASTSource
    source = source_type(
        kernel,
        signature={"params": KernelParams(*(name for name, _ in types)), "V": "constexpr"},
        constexprs={"V": variant},
        attrs={(0, i): [["tt.divisibility", divisor]] for i, (_, divisor) in enumerate(types) if divisor > 1},
    )
    return triton.compile(source, target=target, options=options)
