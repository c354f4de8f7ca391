"""aiter's rows for shapes in no table. They extend the MI355X table and, like it, are not yet measured."""

from mixed_mla.device import DeviceInfo
from mixed_mla.problem import Shape
from mixed_mla.rows import AiterPersistentRow, AiterSplitRow, Row


def default_aiter_row(kv_format: str, shape: Shape, device_info: DeviceInfo) -> Row:
    """The row for one shape. For MXFP4, which aiter cannot read, it is a row that `check_row` refuses."""
    tokens = shape.batch * shape.kv_len // device_info.processors  # of each CU
    # With bf16 Q, 128 tokens of an FP8 cache take 4.4 us to issue and 3.1 to arrive. Quantising Q takes about 6.
    q_format = "fp8" if kv_format == "fp8" and tokens > 512 else "bf16"
    # The other planner gives all CUs the same, but only in whole pieces of at least 196 tokens.
    is_even = device_info.arch == "gfx950" and tokens >= 196 and device_info.processors % max(shape.batch, 1) == 0
    return AiterPersistentRow(kv_format=kv_format, q_format=q_format, fast_mode=not is_even)


def candidate_aiter_rows(kv_format: str, shape: Shape, device_info: DeviceInfo) -> list[Row]:
    """The valid rows worth timing, with the default first."""
    # A limit on splits does something only while it leaves CUs idle.
    limits = [None, *(splits for splits in (1, 4, 16) if splits * shape.batch < device_info.processors)]
    rows = [default_aiter_row(kv_format, shape, device_info)]
    rows += [
        AiterPersistentRow(kv_format=kv_format, q_format=q_format, splits=splits, fast_mode=fast_mode)
        for q_format in ("bf16", "fp8")
        for fast_mode in (True, False)
        for splits in limits
    ]
    rows += [
        AiterSplitRow(kv_format=kv_format, splits=splits)
        for splits in (2, 4, 8, 16, 32, 64)
        if splits * 128 <= shape.kv_len and splits * shape.batch <= 4 * device_info.processors
    ]
    return [row for row in dict.fromkeys(rows) if not row.fault]
