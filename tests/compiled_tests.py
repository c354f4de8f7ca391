"""Runs tests marked `compiled` in a second process, in which Triton compiles.

Without a GPU the suite turns Triton's interpreter on, and that cannot be undone once Triton is imported. To debug such
a test in pytest's own process, set TRITON_INTERPRET=0.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest

_WORKER = pytest.StashKey[ProcessPoolExecutor]()


def _leave_the_interpreter():
    os.environ.update(TRITON_INTERPRET="0", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _run_alone(root, node_id):
    """The outcome and its reason. The process lives on, with its imports and its compiled kernels."""
    reports = []

    class Recorder:
        def pytest_runtest_logreport(self, report):
            reports.append(report)

    os.chdir(root)
    status = pytest.main([node_id, "-p", "no:cacheprovider", "-p", "no:unraisableexception"], [Recorder()])
    for report in reports:
        if not report.passed:
            return report.outcome, report.longrepr[2] if report.skipped else report.longreprtext
    return ("passed", "") if status == pytest.ExitCode.OK else ("failed", f"the second pytest ended with {status!r}")


def pytest_configure(config):
    config.addinivalue_line("markers", "compiled: needs Triton's compiler, as the emulator does, and no GPU")


def pytest_unconfigure(config):
    if _WORKER in config.stash:
        config.stash[_WORKER].shutdown()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("compiled") or os.environ.get("TRITON_INTERPRET") != "1":
        return None
    config = pyfuncitem.config
    if _WORKER not in config.stash:
        config.stash[_WORKER] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _leave_the_interpreter)
    try:
        outcome, reason = config.stash[_WORKER].submit(_run_alone, config.rootpath, pyfuncitem.nodeid).result()
    except BrokenProcessPool:  # a failed assertion in the compiler ends the process
        del config.stash[_WORKER]
        raise
    if outcome == "skipped":
        pytest.skip(reason.removeprefix("Skipped: "))
    if outcome == "failed":
        pytest.fail(reason, pytrace=False)
    return True
