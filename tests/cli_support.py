"""Running the command in the test's own process, on a copy of the top-level files."""

import contextlib
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

from mixed_mla_cli.main import main

ROOT = Path(__file__).parents[1]
TOP_LEVEL = ("task", "utils", "reference", "configs", "submission")


class Run(NamedTuple):
    status: int
    out: str
    err: str


def copy_project(folder):
    folder.mkdir(exist_ok=True)
    for name in TOP_LEVEL:
        shutil.copy(ROOT / f"{name}.py", folder)
    return folder


def append(path, text):
    path.write_text(path.read_text() + text)


@contextlib.contextmanager
def own_top_level_modules():
    """The command loads the top-level files afresh, so the ones that other tests imported are put back."""
    before = {name: sys.modules[name] for name in TOP_LEVEL if name in sys.modules}
    try:
        yield
    finally:
        for name in TOP_LEVEL:
            sys.modules.pop(name, None)
        sys.modules.update(before)


def run_cli(capsys, *arguments):
    try:
        with own_top_level_modules():
            status = main([str(argument) for argument in arguments])
    except SystemExit as stop:
        status = stop.code
    return Run(status, *capsys.readouterr())


def write_submission(path, kv_format="bf16", keep="positions >= 0"):
    """A stranger's file: attention in float32, over the tokens for which the expression `keep` holds."""
    path.write_text(f"""
import torch
from mixed_mla import dequantize
from task import input_t

def custom_kernel(data: input_t):
    q, kv_data, _, _, config = data
    cache = kv_data["{kv_format}"]
    kv = dequantize(*(cache if isinstance(cache, tuple) else [cache]), dtype=torch.float32).view(len(q), -1, 576)
    positions = torch.arange(kv.shape[1], device=q.device)
    kv = kv[:, {keep}]
    return ((q.float() @ kv.mT * config["sm_scale"]).softmax(-1) @ kv[..., :512]).bfloat16()
""")
    return path
