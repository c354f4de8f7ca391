"""The library's pages run as written, and state what their commands measure."""

import re
from pathlib import Path

import pytest
import torch

import mixed_mla

DOCS = Path(__file__).parents[2] / "docs"


def run_examples(page):
    torch.manual_seed(0)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    return names


def test_the_reference_runs_and_names_every_call():
    page = (DOCS / "library.md").read_text()
    out = run_examples(page)["out"]
    assert out.shape == (2, 16, 512) and out.isfinite().all()
    assert all(f"`{name}" in page for name in mixed_mla.__all__ if name.islower())


def test_the_guide_runs_and_names_every_model_type():
    pytest.importorskip("transformers")
    from mixed_mla.integrations.transformers.attention import MODEL_TYPES

    page = (DOCS / "models.md").read_text()
    names = run_examples(page)
    torch.testing.assert_close(names["dense"][:, 0], names["out"])
    assert all(f"`{name}`" in page for name in MODEL_TYPES)


def test_the_guides_errors_are_the_measured_ones():
    pytest.importorskip("transformers")
    from benchmarks.format_error import measure

    page = (DOCS / "models.md").read_text()
    for title, errors in measure().items():
        [line] = [line for line in page.splitlines() if line.startswith(f"| {title} |")]
        assert [float(percent) / 100 for percent in re.findall(r"([\d.]+)%", line)] == pytest.approx(errors, rel=0.1)


def test_the_readmes_example_runs():
    out = run_examples((DOCS.parent / "README.md").read_text())["out"]
    assert out.shape == (1, 16, 512) and out.isfinite().all() and out.any()
