"""The wheel works away from the checkout, and disturbs nothing that is installed."""

import email
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from cli_support import ROOT, append, copy_project


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with the wheel unpacked in it."""
    pytest.importorskip("hatchling")
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def run_installed(site, folder, *arguments):
    command = [sys.executable, "-m", "mixed_mla_cli", *arguments]
    return subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": site}, capture_output=True, text=True)


def test_wheel_claims_two_names_and_no_version_of_torch_or_triton(site):
    (information,) = site.glob("*.dist-info")
    assert {path.name for path in site.iterdir()} == {"mixed_mla", "mixed_mla_cli", information.name}
    requirements = email.message_from_bytes((information / "METADATA").read_bytes()).get_all("Requires-Dist")
    assert [line for line in requirements if line.startswith(("torch", "triton", "aiter"))] == ["torch"]
    assert "mixed-mla = mixed_mla_cli.main:main" in (information / "entry_points.txt").read_text()


def test_check_runs_from_the_private_copy(site, tmp_path):
    run = run_installed(site, tmp_path, "check", "--shapes", "1x1024", "--probes", "1")
    assert run.returncode == 0, run.stdout + run.stderr
    assert f"with the table {site / 'mixed_mla_cli/private_copy/configs.py'}" in run.stdout


def test_tune_refuses_to_change_the_private_copy(site, tmp_path):
    run = run_installed(site, tmp_path, "tune", "--write")
    assert run.returncode == 2 and "not for editing" in run.stderr


def test_in_a_checkout_the_installed_command_uses_the_checkouts_library(site, tmp_path):
    pytest.importorskip("libcst")
    checkout = copy_project(tmp_path / "checkout")
    shutil.copytree(ROOT / "mixed_mla", checkout / "mixed_mla")
    append(checkout / "mixed_mla/rows.py", 'print("the edited library")\n')
    run = run_installed(site, tmp_path, "bundle", "--dir", checkout, "--backend", "torch")
    assert run.returncode == 0 and run.stdout.count("the edited library") == 1, run.stdout + run.stderr
    assert "the edited library" in (tmp_path / "dist/submission.py").read_text()
