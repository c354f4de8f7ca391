"""Replacing a file so that a failure leaves the old one whole."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write and verify, which takes `path`'s place if the block succeeds."""
    path = path.resolve()  # a link keeps pointing at the file
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".draft-") as folder:
        draft = Path(folder) / path.name
        yield draft
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
