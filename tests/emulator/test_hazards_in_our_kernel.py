"""Each kind of hazard is caught when what prevents it is deleted from our kernel's assembly.

The edits find their instructions by pattern, and fail if there are none.
"""

import re

import pytest

import reference
import submission
from mixed_mla import CDNA4Row, TritonRow
from mixed_mla_cli.emulator import HazardKind, UnknownInstruction, emulating

pytestmark = pytest.mark.compiled

STORE, BARRIER, WAIT, LABEL = r"(global|buffer)_store", r"s_barrier", r"s_waitcnt.*vmcnt", r"\.LBB\w+:"
PORTABLE, CDNA4 = TritonRow(programs=5), CDNA4Row(programs=3)


def hazards_with(edit, row=PORTABLE):
    """Two sequences over a few programs, so that they are split and some program combines."""
    data = reference.generate_ragged_input([1, 1], [700, 330], device="cpu")
    with emulating("gfx950", edit=edit) as gpu:
        submission.run_row(data, row)
    return gpu.hazards


def deleting(choose):
    """An edit that deletes the lines whose numbers `choose(lines)` gives."""

    def edit(assembly):
        lines = [line.strip() for line in assembly.splitlines()]
        doomed = set(choose(lines))
        assert doomed, "the kernel has no such instruction"
        return "\n".join("" if number in doomed else line for number, line in enumerate(assembly.splitlines()))

    return edit


def every(lines, pattern, start=0, stop=None):
    return [number for number in range(start, stop or len(lines)) if re.match(pattern, lines[number])]


def all_of(pattern):
    return lambda lines: every(lines, pattern)


def between_store_and_release(lines, pattern):
    """Up to the last barrier before each buffer_wbl2."""
    for release in every(lines, "buffer_wbl2"):
        if stores := every(lines, STORE, stop=release):
            barriers = every(lines, BARRIER, stores[-1], release)
            yield from every(lines, pattern, stores[-1], barriers[-1] + 1) if barriers else ()


def following(lines, first, pattern, last):
    """After each match of `first`, up to the next of `last`."""
    for start in every(lines, first):
        yield from every(lines, pattern, start, next(iter(every(lines, last, start + 1)), None))


def barriers_beside_products(lines):
    products = every(lines, "v_mfma")
    return every(lines, BARRIER, products[0], products[-1])


def test_the_kernel_as_it_is_has_none():
    assert hazards_with(None) == []


@pytest.mark.parametrize(
    ("choose", "kind"),
    [
        pytest.param(all_of(r"s_waitcnt vmcnt\(\d+\)$"), HazardKind.MISSING_WAIT, id="waits for loads"),
        pytest.param(all_of(r"s_waitcnt lgkmcnt\([1-9]"), HazardKind.MISSING_WAIT, id="waits for LDS reads"),
        pytest.param(barriers_beside_products, HazardKind.MISSING_BARRIER, id="the loop's barriers"),
        pytest.param(
            lambda lines: following(lines, "ds_write", r"s_waitcnt.*lgkmcnt\(0", BARRIER),
            HazardKind.MISSING_BARRIER,
            id="waits for LDS writes",
        ),
        pytest.param(
            lambda lines: between_store_and_release(lines, WAIT),
            HazardKind.MISSING_RELEASE,
            id="the wait before the merge's barrier",
        ),
        pytest.param(
            lambda lines: between_store_and_release(lines, BARRIER),
            HazardKind.MISSING_RELEASE,
            id="the merge's barrier",
        ),
        pytest.param(all_of("buffer_wbl2"), HazardKind.MISSING_RELEASE, id="the write-back"),
        pytest.param(
            lambda lines: following(lines, "buffer_wbl2", WAIT, r"\w+_atomic"),
            HazardKind.MISSING_RELEASE,
            id="the wait for the write-back",
        ),
        pytest.param(all_of("buffer_inv"), HazardKind.MISSING_ACQUIRE, id="the invalidation"),
    ],
)
def test_a_deletion_is_caught(choose, kind):
    assert kind in {hazard.kind for hazard in hazards_with(deleting(choose))}


@pytest.mark.parametrize(
    ("pattern", "kind"),
    [(WAIT, HazardKind.MISSING_WAIT), (BARRIER, HazardKind.MISSING_BARRIER)],
    ids=["wait", "barrier"],
)
def test_a_deletion_from_around_the_copies_into_lds_is_caught(pattern, kind):
    def in_the_tile_loop(lines):
        """Which ends at its last jump back, since the compiler may put all the products before the waits."""
        products = every(lines, "v_mfma")
        start = every(lines, LABEL, stop=products[0])[-1]
        labels = {lines[number].partition(":")[0] for number in every(lines, LABEL, start, products[-1])}
        jumps = [number for number in every(lines, "s_c?branch", start) if lines[number].split()[1] in labels]
        return every(lines, pattern, products[0], jumps[-1])

    assert hazards_with(None, CDNA4) == []
    assert kind in {hazard.kind for hazard in hazards_with(deleting(in_the_tile_loop), CDNA4)}


def test_loads_that_overrun_the_cache_are_caught():
    def edit(assembly):
        return re.sub(
            r"((?:global|buffer)_load_(?:lds_)?dwordx4 .*?)( offset:\d+)?$", r"\1 offset:2048", assembly, flags=re.M
        )

    overruns = [hazard for hazard in hazards_with(edit) if hazard.kind is HazardKind.OUT_OF_BOUNDS]
    assert any(f"which has {1030 * 576:,}" in hazard.detail for hazard in overruns)


def test_a_hazard_names_its_line_of_source():
    hazard = hazards_with(deleting(all_of("buffer_inv")))[0]
    assert re.match(r"missing acquire: `\w+_load_.*` \(\w+\.py:\d+, assembly line \d+\) in wave \d", str(hazard))


def test_an_unknown_instruction_is_an_error():
    with pytest.raises(UnknownInstruction, match="`v_imagined_b32 v0`.*no model of its opcode"):
        hazards_with(lambda assembly: assembly.replace("\ts_barrier", "\tv_imagined_b32 v0"))
