"""What lets one process find the kernels that another compiled."""

import os
import subprocess
import sys

_KEYS = """
import sys, triton
from mixed_mla import HopperRow, TritonRow
from mixed_mla.device import KNOWN_DEVICES
from mixed_mla.kernels.compiling import compile_variant
from mixed_mla.problem import Shape
from mixed_mla.runtime.meta import meta_problem
from mixed_mla.runtime.precompile import variants_of

triton.compile = lambda source, **options: source.hash()
variants = [
    variant
    for layout, page_size in (("ragged", 1), ("paged", 64), ("page_list", 64), ("topk", 64))
    for problem in [meta_problem(Shape(4, 1024), "fp8", KNOWN_DEVICES["sm90"], kv_layout=layout, page_size=page_size)]
    for row in (HopperRow(programs=8), TritonRow(programs=8, merge="launch"))
    for variant in variants_of(problem, row)
]
print(*sorted(map(compile_variant, variants[:: int(sys.argv[1])])))
"""


def test_a_kernels_cache_key_does_not_depend_on_what_was_compiled_before():
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    forwards, backwards = (
        subprocess.check_output([sys.executable, "-c", _KEYS, step], env=environment).split() for step in ("1", "-1")
    )
    assert len(set(forwards)) == 12 and forwards == backwards
