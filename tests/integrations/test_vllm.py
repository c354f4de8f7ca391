"""The backend in real vLLM, which runs in processes of its own since it keeps global state."""

import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
from cases import assert_correct, make_case

from mixed_mla.integrations.vllm import register

ROOT = Path(__file__).parents[2]
IS_INSTALLED = bool(importlib.metadata.entry_points(group="vllm.general_plugins", name="mixed_mla"))
needs_vllm = pytest.mark.skipif(
    not (importlib.util.find_spec("vllm") and IS_INSTALLED), reason="needs vLLM, and mixed-mla installed beside it"
)


def python(*arguments):
    from benchmarks.vllm_decode import ENVIRONMENT

    environment = ENVIRONMENT | {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    run = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-2000:] + run.stderr[-4000:]
    return run.stdout.splitlines()


def test_the_entry_point_leaves_alone_a_vllm_that_takes_no_new_backend(monkeypatch):
    entry_points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    [(name, value)] = entry_points["vllm.general_plugins"].items()
    assert importlib.metadata.EntryPoint(name, value, "").load() is register
    registry = ModuleType("vllm.v1.attention.backends.registry")
    registry.AttentionBackendEnum = object
    for module in (registry, None):
        monkeypatch.setitem(sys.modules, registry.__name__, module)
        assert register() is None


def test_the_entry_point_imports_no_kernel():
    """Every vLLM process loads it, whichever backend is chosen."""
    modules = python("-c", "import sys, mixed_mla.integrations.vllm; print(*sys.modules, sep='\\n')")
    assert "mixed_mla.integrations.vllm" in modules
    assert not [name for name in modules if name.startswith("mixed_mla.kernels")]


@needs_vllm
def test_the_flag_is_all_that_installing_adds_and_it_reaches_a_spawned_engine():
    *_, pickled = python(
        "-c",
        """
import pickle, sys
from vllm.config import AttentionConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.attention.backends.registry import AttentionBackendEnum

parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
flags = parser.parse_args(["--model", ".", "--attention-backend", "MIXED_MLA"])
chosen = EngineArgs.from_cli_args(flags).attention_backend
assert not any(member.is_overridden() for member in AttentionBackendEnum)
assert not any(name.startswith(("mixed_mla.kernels.", "mixed_mla.integrations.vllm.")) for name in sys.modules)
print(pickle.dumps(AttentionConfig(backend=chosen)))
""",
    )
    assert (
        python("-c", f"import pickle; print(pickle.loads({pickled}).backend.get_class().get_name())")[-1] == "MIXED_MLA"
    )


@needs_vllm
@pytest.mark.parametrize("causal", [True, False])
def test_ragged_queries_and_a_graphs_padding_with_the_lse(device, causal):
    from vllm.config import VllmConfig, set_current_vllm_config

    from mixed_mla.integrations.vllm.backend import MixedMLAImpl, MixedMLAMetadataBuilder

    arguments = dict.fromkeys(["alibi_slopes", "sliding_window", "logits_soft_cap", "kv_sharing_target_layer_name"])
    arguments |= {"num_heads": 16, "head_size": 576, "scale": 1 / 24, "num_kv_heads": 1, "kv_cache_dtype": "fp8"}
    arguments |= {"attn_type": "decoder", "q_lora_rank": None, "kv_lora_rank": 512, "kv_b_proj": None}
    arguments |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "qk_head_dim": 192, "v_head_dim": 128}
    with set_current_vllm_config(VllmConfig()):
        impl = MixedMLAImpl(**arguments)
        with pytest.raises(NotImplementedError, match="sliding_window to be None, got 512"):
            MixedMLAImpl(**arguments | {"sliding_window": 512})
    impl.need_to_return_lse_for_decode = True  # as under context parallelism

    longest = MixedMLAMetadataBuilder.reorder_batch_threshold
    case = make_case([700, 300, 9, 0], [1, longest, 3, 0], page_size=64, device=device, q_pair=True, causal=causal)
    decode = SimpleNamespace(block_table=case.index[0], seq_lens=case.index[1], qo_indptr=case.qo_indptr)
    metadata, layer = SimpleNamespace(decode=decode, causal=causal), SimpleNamespace(_k_scale=case.kv_scale[0])
    assert_correct(case, *impl.forward_mqa((case.q, case.q_rope), case.kv.squeeze(2), metadata, layer))


@needs_vllm
@pytest.mark.gpu
@pytest.mark.parametrize(("kv_cache_dtype", "drafts", "least_share"), [("auto", 0, 0.95), ("fp8", 3, 0.88)])
def test_generation_under_graphs_follows_transformers(kv_cache_dtype, drafts, least_share):
    torch.cuda.empty_cache()
    options = "--layers=2", f"--drafts={drafts}", "--no-timing"
    lines = python("-m", "benchmarks.vllm_decode", "MIXED_MLA", kv_cache_dtype, *options)
    [figures] = [json.loads(line) for line in lines if line.startswith("{")]
    print(figures)
    assert figures["same_top_token"] >= least_share * figures["tokens"]
    assert figures["worst_shortfall"] < 0.5  # a token from wrong attention would fall short by about 3
    assert not drafts or figures["accepted_drafts"] > 0
