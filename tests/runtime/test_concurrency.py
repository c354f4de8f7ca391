"""Calls that overlap on a GPU, and the memory that they leave behind."""

import threading
from dataclasses import replace

import pytest
import torch
from cases import assert_correct, make_case, same_bits

import submission

pytestmark = pytest.mark.gpu


def test_custom_kernel_on_two_streams_at_once():
    cases = [make_case([8192] * 4, device="cuda", seed=seed, margin=0, q_gain=1) for seed in range(2)]
    inputs = [case.competition_data() for case in cases]
    expected = [submission.custom_kernel(data) for data in inputs]
    for case, data, out in zip(cases, inputs, expected, strict=True):
        assert_correct(case, out, bound=submission.choose_row(data).error_bound)
    streams, results = [torch.cuda.Stream() for _ in cases], [[], []]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # cycles; calls queue up behind it, and then overlap
    for _ in range(150):
        for data, stream, outs in zip(inputs, streams, results, strict=True):
            with torch.cuda.stream(stream):
                outs.append(submission.custom_kernel(data))
    torch.cuda.synchronize()
    assert all(same_bits(out, wanted) for outs, wanted in zip(results, expected, strict=True) for out in outs)


def test_at_most_64_mib_are_held_however_many_streams_threads_and_shapes():
    case = make_case([8192] * 4, device="cuda", margin=0, q_gain=1)
    before, agreed = torch.cuda.memory_allocated(), []
    expected = case.call()
    torch.cuda.synchronize()

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()):
            for cut in range(20):
                replace(case, kv=case.kv[: -4 * (20 * number + cut + 1)]).call()
            submission.custom_kernel(case.competition_data())
            agreed.append(same_bits(case.call(), expected))

    threads = [threading.Thread(target=work, args=(number,)) for number in range(24)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.synchronize()
    assert agreed == [True] * 24
    assert torch.cuda.memory_allocated() - before <= 64 * 2**20
