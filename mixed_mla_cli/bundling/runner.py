"""What GPU MODE's runner, kernelbot, asks of an upload."""

import base64
import json
import zlib
from typing import NamedTuple

from mixed_mla_cli.errors import CommandError

LEADERBOARD = "amd-mixed-mla"
RUNNER_PYTHON = (3, 12)
RUNNER_TRITON = "3.6"  # beside the MI355X
MAX_BYTES = 1_000_000
MAX_PAYLOAD = 65_535  # characters in all the inputs of a GitHub workflow dispatch
# The runner's task.py, utils.py, reference.py and eval.py, its cases and the dispatch's other inputs. They follow the
# upload in one zlib stream, where they take 13,005 characters after an empty file and about 12,600 after a bundle.
_RUNNERS_SHARE = 13_100
BANNED_LETTERS = "stream"  # in any case; its way of banning work on side streams


class RunnerGpu(NamedTuple):
    name: str  # as popcorn spells it
    is_on_github: bool  # the others run on Modal, which takes the files as they are


RUNNER_GPUS = {
    "gfx950": RunnerGpu("MI355X", True),
    "gfx942": RunnerGpu("MI300", True),
    "sm90": RunnerGpu("H100", False),
    "sm80": RunnerGpu("A100", False),
}


def remark_on_triton(arch: str) -> None:
    """Say so if the machine code for `arch` that is compiled here is not what the leaderboard will run."""
    import triton  # the rest of this module does without

    if arch == "gfx950" and not triton.__version__.startswith(f"{RUNNER_TRITON}."):
        print(
            f"This is Triton {triton.__version__}, and the runner's {RUNNER_TRITON} compiles to other code. For that, "
            f"use `TRITON_VERSION={RUNNER_TRITON} ./run` or install it; it needs Python 3.14 or older."
        )


def payload_size(source: str) -> int:
    """The characters of the dispatch that would carry this upload: base64 of zlib of JSON, at the default level."""
    return len(base64.b64encode(zlib.compress(json.dumps(source).encode()))) + _RUNNERS_SHARE


def check_size(source: str, gpu: RunnerGpu) -> None:
    if (size := len(source.encode())) > MAX_BYTES:
        raise CommandError(f"the runner takes at most {MAX_BYTES:,} bytes, and the bundle has {size:,}")
    if gpu.is_on_github and (payload := payload_size(source)) > MAX_PAYLOAD:
        raise CommandError(
            f"the {gpu.name} runner's dispatch holds {MAX_PAYLOAD:,} characters, and this bundle needs {payload:,}; "
            "shorten configs.py or submission.py, whose comments count too"
        )
