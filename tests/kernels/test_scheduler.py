"""However a batch is split among programs, and whoever combines the partials, the answer is the same."""

from dataclasses import replace

import pytest
import torch
import triton.language as tl
from cases import assert_correct, make_case, same_bits

import submission
from mixed_mla import TritonRow
from mixed_mla.backends import triton_backend
from mixed_mla.device import KNOWN_DEVICES
from mixed_mla.heuristics.defaults import candidate_rows, default_row
from mixed_mla.kernels import planning
from mixed_mla.kernels.common import combine_launch, epilogue, scheduler
from mixed_mla.kernels.common.division import divisor
from mixed_mla.kernels.common.workspace import workspace_bytes
from mixed_mla.kernels.portable import loop
from mixed_mla.kernels.portable.variant import PortableVariant
from mixed_mla.problem import Shape
from mixed_mla.rows import KV_FORMATS, check_row
from mixed_mla.runtime.meta import meta_problem


def uniform_case(batch, kv_len, **options):
    """With no dead slots, so that the scheduler takes its short cut for uniform batches."""
    return make_case([kv_len] * batch, margin=0, **options)


@pytest.fixture
def work_items(monkeypatch):
    """(program, sequence, begin, end) of each work item that the interpreter finishes."""

    def record(params, work, *rest):
        fields = tl.program_id(1), work.sequence, work.begin, work.end
        items.append(tuple(field.handle.data.item() for field in fields))
        return epilogue.finish_work_item(params, work, *rest)

    items = []
    monkeypatch.setattr(loop, "finish_work_item", record)
    return items


@pytest.mark.interpreter
@pytest.mark.parametrize("merge", ["last", "launch", "wait"])
def test_every_split_in_the_interpreter(merge):
    """Programs run one at a time here, so each that waits gives up, and the last arrival steps in."""
    cases = [uniform_case(3, 70, heads=2), make_case([80, 80], heads=2, page_size=16), make_case([130, 0, 20], heads=2)]
    for case, counts in zip(cases, [(2, 4, 7), (3, 4), (3, 12)], strict=True):
        for programs in counts:
            assert_correct(case, *case.run(TritonRow(programs=programs, tile=16, merge=merge)))


@pytest.mark.interpreter
def test_sequences_get_programs_of_their_own_only_where_that_costs_little(work_items):
    case = make_case([16 * 7, 16 * 4], heads=1, page_size=16)
    assert_correct(case, *case.run(TritonRow(programs=4, tile=16)))
    assert work_items == [(0, 0, 0, 64), (1, 0, 64, 112), (2, 1, 0, 64)]  # four tiles each, where three would do
    work_items.clear()
    case = make_case([16 * 7, 16], heads=1, page_size=16)
    assert_correct(case, *case.run(TritonRow(programs=2, tile=16)))
    assert work_items == [(0, 0, 0, 64), (1, 0, 64, 112), (1, 1, 0, 16)]


@pytest.mark.interpreter
@pytest.mark.parametrize(("batch", "kv_len", "programs"), [(2, 112, 5), (3, 80, 4), (3, 16 * 9, 2)])
def test_the_host_splits_a_uniform_batch_as_the_device_would(work_items, batch, kv_len, programs):
    row = TritonRow(programs=programs, tile=16)
    uniform_case(batch, kv_len, heads=1).run(row)
    by_the_host = work_items.copy()
    work_items.clear()
    make_case([kv_len] * batch, heads=1, page_size=16).run(row)
    assert by_the_host == work_items


@pytest.mark.interpreter
def test_a_uniform_batch_is_not_split_for_the_sake_of_one_tile(work_items):
    case = uniform_case(3, 32, heads=1)
    assert_correct(case, *case.run(TritonRow(programs=2, tile=16)))
    assert work_items == [(0, 0, 0, 32), (0, 1, 0, 32), (1, 2, 0, 32)]


@pytest.mark.interpreter
@pytest.mark.parametrize("merge", ["last", "launch"])
def test_a_program_that_starts_more_sequences_gets_fewer_tiles(work_items, monkeypatch, merge):
    monkeypatch.setattr(PortableVariant, "start_cost", 2)
    case = make_case([16 * 10, 16, 16], heads=1, page_size=16)
    assert_correct(case, *case.run(TritonRow(programs=2, tile=16, merge=merge)))
    assert work_items == [(0, 0, 0, 112), (1, 0, 112, 160), (1, 1, 0, 16), (1, 2, 0, 16)]
    case = make_case([40, 0, 70, 20], [1, 5, 1, 2], heads=7)  # runs that begin and end among the empty units
    for programs in (3, 5, 7):
        assert_correct(case, *case.run(TritonRow(programs=programs, tile=16, merge=merge)))


@pytest.mark.interpreter
def test_a_call_stopped_between_its_two_launches_harms_no_later_one(monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    row = TritonRow(programs=3, tile=16, merge="launch")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(combine_launch, "combine", interrupt)
        make_case([48], heads=2).run(row)
    whole = make_case([16, 16, 16], heads=2, seed=1)
    assert_correct(whole, *whole.run(row))


@pytest.mark.interpreter
def test_more_sequences_than_the_scheduler_reads_at_once():
    case = make_case([40, *[0] * 600, 70, 33], [1, *[0] * 600, 1, 1], heads=1)
    assert_correct(case, *case.run(TritonRow(programs=3, tile=32)))


@pytest.mark.interpreter
def test_offsets_that_only_start_like_a_uniform_batch():
    case = uniform_case(2, 32, heads=1)
    for index in (([0, 1, 2], [0, 32, 50]), ([0, 1, 1], [0, 32, 64]), ([0, 1, 2], [0, 32, 65])):
        changed = case.with_index(*index)
        assert_correct(changed, *changed.run(TritonRow(programs=4, tile=16)))


@pytest.mark.interpreter
def test_a_uniform_batch_followed_by_a_query_of_no_sequence():
    case = uniform_case(2, 32, q_lens=[1, 2], heads=1)
    case = case.with_index([0, 1, 2], case.index[1])
    assert_correct(case, *case.run(TritonRow(programs=2, tile=16)))


@pytest.mark.interpreter
def test_uniform_offsets_that_run_past_the_cache_as_config_says_they_do():
    case = uniform_case(3, 32, heads=1).with_index([0, 1, 2, 3], [0, 48, 96, 144])
    data = case.competition_data()
    data[4]["kv_seq_len"] = 48
    assert_correct(case, submission.run_row(data, TritonRow(programs=9, tile=16, merge="launch")))


@pytest.mark.interpreter
def test_offsets_that_go_wrong_beyond_the_first_block_of_sequences(monkeypatch):
    monkeypatch.setattr(loop, "SCAN", tl.constexpr(4))
    case = uniform_case(4, 16, heads=1)
    shorter = case.with_index(case.index[0], [0, 16, 32, 48, 50])
    assert_correct(shorter, *shorter.run(TritonRow(programs=4, tile=16)))
    case = uniform_case(9, 16, heads=1)
    backwards = case.with_index([0, 6, 0, 0, 0, 1, 2, 3, 6, 9], case.index[1])
    assert_correct(backwards, *backwards.run(TritonRow(programs=12, tile=16)))


@pytest.mark.interpreter
def test_programs_that_leave_two_partials(work_items):
    case = uniform_case(3, 16 * 8, heads=1)
    assert_correct(case, *case.run(TritonRow(programs=4, tile=16, merge="launch")))
    assert [item[:2] for item in work_items] == [(0, 0), (1, 0), (1, 1), (2, 1), (2, 2), (3, 2)]


@pytest.mark.interpreter
def test_more_query_rows_than_the_m_blocks_hold(monkeypatch):
    """Two passes of two m blocks, each split, and each beginning at another head."""
    monkeypatch.setattr(planning, "_MAX_M_BLOCKS", 2)
    case = uniform_case(1, 48, q_lens=3, heads=37, sinks=True)
    assert_correct(case, *case.run(TritonRow(programs=8, tile=16, merge="launch")))


def test_more_tiles_than_an_int32_counts_give_nan(device):
    """Through shared pages: 2 ** 7 sequences of 2 ** 30 tokens, all on one page whose tokens are one row."""
    case = make_case([1] * 128, heads=1, page_size=1, device=device, margin=0)
    case.kv = case.kv[:1].expand(1, 2**20, 1, 576)
    case = case.with_index(torch.zeros(128, 2**10), [2**30] * 128)
    row = TritonRow(programs=2, tile=16) if device == "cpu" else None
    assert all(result.isnan().all() for result in case.run(row))
    case.index[1].fill_(1)
    assert all(result.isfinite().all() for result in case.run(row))


@pytest.mark.interpreter
@pytest.mark.parametrize("most_units", [1, 40])
def test_rows_are_nan_when_the_passes_or_only_the_tiles_are_too_many(monkeypatch, most_units):
    for module in (planning, scheduler):
        monkeypatch.setattr(module, "MAX_UNITS", type(scheduler.MAX_UNITS)(most_units))
    case = make_case([16 * 30, 16 * 20], heads=1, page_size=16)
    assert all(result.isnan().all() for result in case.run(TritonRow(programs=2, tile=16)))


def test_a_reciprocal_divides_exactly():
    for value in (1, 2, 3, 7, 48, 132, 255, 256, 1023, 2**25 + 1, 2**31 - 1):
        word = divisor(value) % 2**64
        largest = (2**31 - 1) // value * value
        for dividend in (0, value - 1, value, largest - 1, largest, 2**31 - 1):
            assert dividend * (word >> 32) >> (word & 63) == dividend // value


@pytest.mark.gpu
@pytest.mark.parametrize("merge", ["last", "launch", "wait"])
def test_every_merge_of_the_portable_loop_on_a_gpu(merge):
    if merge == "wait" and torch.version.hip:
        pytest.skip("waiting is for NVIDIA GPUs")
    for case in (uniform_case(7, 3000, device="cuda"), make_case([9000, 1, 700], device="cuda")):
        for programs in (1, 2, 13, 131, 4096):
            row = TritonRow(programs=programs, tile=32, merge=merge)
            out, lse = case.run(row)
            assert_correct(case, out, lse)
            assert same_bits(case.run(row)[0], out)


SHAPES = [Shape(0, 0), Shape(1, 1, 1), Shape(7, 3000, 37, 3), Shape(2**20, 2047, 128, 8), Shape(1, 2**31 - 2**17)]


@pytest.mark.parametrize("arch", KNOWN_DEVICES)
@pytest.mark.parametrize("kv_format", KV_FORMATS)
def test_any_shape_gets_valid_rows_and_a_bounded_workspace(arch, kv_format):
    for shape in SHAPES:
        problem = meta_problem(shape, kv_format, KNOWN_DEVICES[arch])
        rows = candidate_rows("triton", problem)
        assert rows[0] == default_row("triton", problem)
        for row in [*rows, type(rows[0])(kv_format=kv_format, programs=4096)]:
            check_row(row)
            assert row.kv_format == kv_format
            plan = triton_backend.triton_plan(problem, row)
            programs, variant = plan.grid[0] * plan.grid[1], plan.variants[0]
            assert programs <= variant.max_partials and workspace_bytes(programs, variant) <= 65 << 20
            assert (
                variant.merge != "wait"
                or programs <= variant.max_programs(problem.device) <= 2 * problem.device.processors
            )


def test_a_true_hint_of_many_queries_does_not_widen_every_program():
    problem = meta_problem(Shape(64, 4096), "fp8", KNOWN_DEVICES["sm90"])
    mixed = replace(problem, tensors=problem.tensors._replace(q=problem.tensors.q.new_empty(71, 16, 576)))
    hinted = replace(mixed, shape=Shape(64, 4096, 16, 8))
    plans = [planning.plan_launches(each, default_row("triton", each)) for each in (problem, mixed, hinted)]
    assert plans[0] == plans[1] == plans[2]
