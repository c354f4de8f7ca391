"""Rows and tables refuse bad settings by name."""

import re
from pathlib import Path

import pytest

import configs
from mixed_mla import AiterPersistentRow, AiterSplitRow, HopperRow, TorchRow, TritonRow
from mixed_mla.device import KNOWN_DEVICES, DeviceInfo
from mixed_mla.heuristics.aiter import candidate_aiter_rows, default_aiter_row
from mixed_mla.problem import Shape
from mixed_mla.rows import check_row, check_tables, table_name_for


@pytest.mark.parametrize(
    "row, field",
    [
        (TritonRow(programs=0), "programs"),
        (TritonRow(programs=4.0), "programs"),
        (TritonRow(programs=True), "programs"),
        (TritonRow(programs=None), "programs"),
        (TritonRow(programs=4, warps=[4]), "warps"),
        (TritonRow(programs=4, merge="first"), "merge"),
        (TritonRow(programs=4, math="fp8", kv_format="mxfp4"), "math"),
        (HopperRow(programs=4, stages=1), "stages"),
        (TorchRow(kv_format="fp4"), "kv_format"),
        (AiterSplitRow(splits=1), "splits"),
        (AiterPersistentRow(kv_format="mxfp4"), "kv_format"),
        (AiterPersistentRow(kv_format="bf16", q_format="fp8"), "q_format"),
        (AiterPersistentRow(fast_mode=1), "fast_mode"),
    ],
)
def test_a_bad_field_is_named(row, field):
    with pytest.raises(ValueError, match=rf"^row: {type(row).__name__}\.{field}"):
        check_row(row)


def test_a_bad_row_is_refused_on_import_with_its_key():
    source = re.sub(r"\(32, 8192\): .*", "(32, 8192): AiterSplitRow(splits=0),", Path(configs.__file__).read_text())
    with pytest.raises(ValueError, match=re.escape("TABLES['MI355X'][(32, 8192)]: AiterSplitRow.splits must be")):
        exec(source, {})


@pytest.mark.parametrize("table", [{4: TorchRow()}, {(4, 0): TorchRow()}, {(4, 1024): {"splits": 4}}, [TorchRow()]])
def test_a_malformed_table_is_refused(table):
    with pytest.raises((TypeError, ValueError), match="^TABLES.*'H100'"):
        check_tables({"H100": table})


def test_only_rows_that_round_to_fp8_get_the_loose_bound():
    loose = AiterSplitRow(splits=2), AiterPersistentRow(q_format="fp8"), TritonRow(programs=1, math="fp8")
    tight = AiterSplitRow(splits=2, kv_format="bf16"), AiterPersistentRow(), TritonRow(programs=1), TorchRow()
    assert [{row.error_bound for row in rows} for rows in (loose, tight)] == [{0.05}, {0.005}]


@pytest.mark.parametrize(
    "name, arch, table",
    [
        ("NVIDIA H100 80GB HBM3", "sm90", "H100"),
        ("NVIDIA H100-SXM5", "sm90", "H100"),
        ("NVIDIA GH100X", "sm90", None),
        ("AMD Radeon Graphics", "gfx950", "MI355X"),
        ("AMD Instinct MI300X", "gfx942", None),
    ],
)
def test_a_table_is_found_by_a_word_of_the_name(name, arch, table):
    assert table_name_for(DeviceInfo(name, arch, 100, 65536), ("MI355X", "H100")) == table


@pytest.mark.parametrize("shape", [Shape(1, 256), Shape(4, 8192), Shape(1000, 1024)])
def test_the_aiter_rule_offers_only_valid_rows(shape):
    for kv_format in ("bf16", "fp8"):
        rows = candidate_aiter_rows(kv_format, shape, KNOWN_DEVICES["gfx950"])
        assert rows[0] == default_aiter_row(kv_format, shape, KNOWN_DEVICES["gfx950"])
        assert {(row.kv_format, row.fault) for row in rows} == {(kv_format, None)}
    assert candidate_aiter_rows("mxfp4", shape, KNOWN_DEVICES["gfx950"]) == []
