"""What the Hopper loop's inline assembly takes for granted of the compiler. No GPU is needed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
backend = pytest.importorskip("mixed_mla.backends.triton_backend")

VARIANTS = [
    {"cache": "e4m3fn"},
    {"cache": "mxfp4", "rows": 32, "m_blocks": 2, "page_size": 1},  # the smallest ring beside the largest other buffers
    {"cache": "bf16", "q_type": "fp16", "rows": 32, "page_size": 64},
]


def check_compiled(settings):
    from triton._C.libtriton import ir, nvidia, passes

    from mixed_mla.kernels.common.params import Variant
    from mixed_mla.kernels.compiling import compile_variant
    from mixed_mla.kernels.planning import hopper_shared_bytes

    variant = Variant("hopper", "sm90", merge="wait", **settings)
    kernel = compile_variant(variant)
    assert kernel.metadata.shared + 1024 <= hopper_shared_bytes(variant)

    context = ir.context()
    ir.load_dialects(context)
    nvidia.load_dialects(context)
    module = ir.parse_mlir_module(kernel.metadata_group["hopper_kernel.ttgir"], context)
    allocation = ir.pass_manager(context)
    passes.convert.add_scf_to_cf(allocation)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(allocation, 90, 87)
    allocation.run(module, "allocate")
    ring_offsets = re.findall(r"local_alloc .*offset = (\d+).*memdesc<18x64x", str(module))
    assert ring_offsets == ["0"], "the copies expect the ring at the start of shared memory"

    copies = re.findall(r"LDGSTS.*desc\[UR(\d+)\]", kernel.asm["sass"])
    assert copies and all(int(register) % 2 == 0 for register in copies), "an odd descriptor is an illegal instruction"


@pytest.mark.skipif(not backend.HAS_HOPPER_GLUON, reason="the Hopper loop is for Triton 3.6 and 3.7")
@pytest.mark.parametrize("settings", VARIANTS, ids=lambda settings: settings["cache"])
def test_the_ring_is_where_the_copies_put_it_and_they_are_encoded_legally(settings):
    """In a process of its own, since one that interprets kernels cannot compile them."""
    here = Path(__file__).parent
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join([str(here), *sys.path])}
    program = f"from test_sm90 import check_compiled; check_compiled({settings})"
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
