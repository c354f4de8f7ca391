"""Looking a call up in the tuned tables."""

from collections.abc import Mapping

from mixed_mla.device import DeviceInfo
from mixed_mla.formats.registry import COMPETITION_FORMATS
from mixed_mla.rows import Row, table_name_for

Tables = Mapping[str, Mapping[tuple[int, int], Row]]

library_tables: dict[str, dict[tuple[int, int], Row]] = {}  # what `mixed_mla.use_tables` was given


def listed_row(tables: Tables, device: DeviceInfo, shape: tuple[int, ...]) -> Row | None:
    """The row that the device's table has for a Shape. Tables are for 16 heads and one query token."""
    gpu = table_name_for(device, tuple(tables))
    return tables[gpu].get((shape[0], shape[1])) if gpu and shape[2] == 16 and shape[3] == 1 else None


def competition_choice(
    tables: Tables, device: DeviceInfo, shape: tuple[int, ...], forced_format: str | None
) -> tuple[str, Row | None]:
    """Which of the competition's caches to read, and the listed row, which names it unless a format is forced."""
    listed = listed_row(tables, device, shape)
    return forced_format or (listed.kv_format if listed and listed.kv_format in COMPETITION_FORMATS else "fp8"), listed
