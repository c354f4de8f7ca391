"""Without a GPU, Triton runs in its interpreter and tests marked `gpu` skip."""

import importlib.util
import os

import numpy
import pytest
import torch

pytest_plugins = ["compiled_tests"]

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when a kernel is defined, so before any is imported


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA or ROCm GPU")
    config.addinivalue_line("markers", "interpreter: runs Triton on CPU tensors, which is set up only without a GPU")
    if os.environ.get("TRITON_INTERPRET") == "1" and importlib.util.find_spec("triton"):
        import triton

        if triton.__version__.startswith("3.6.") and numpy.lib.NumpyVersion(numpy.__version__) >= "2.4.0":
            raise pytest.UsageError("Triton 3.6's interpreter needs numpy<2.4, which ./run test installs")
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)  # the workers already fill the cores, and idle threads would spin


def pytest_itemcollected(item):
    """So that `-m gpu` selects every test that uses the GPU at hand."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if HAS_GPU and "device" in item.fixturenames and "device" not in parameters:
        item.add_marker(pytest.mark.gpu)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA or ROCm GPU")
    if item.get_closest_marker("interpreter"):
        if HAS_GPU:
            pytest.skip("needs Triton's interpreter, which is used only without a GPU")
        pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def no_warm_calls():
    """A launch remembered from one test would bypass what the next one patches."""
    from mixed_mla.runtime.launch_cache import warm_calls

    warm_calls.clear()


@pytest.fixture
def device():
    """Where Triton kernels run: the GPU, or the CPU by way of the interpreter."""
    return "cuda" if HAS_GPU else "cpu"
