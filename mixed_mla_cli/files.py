"""Writing files so that nothing of the user's is lost."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from mixed_mla_cli.errors import CommandError

_MAX_OUTPUT_BYTES = 1 << 26  # no output of ours is larger, so a larger file is refused unread


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a draft to write and verify, which takes `path`'s place if the block succeeds."""
    path = path.resolve()  # a link keeps pointing at the file
    if path.exists() and not os.access(path, os.W_OK):
        raise CommandError(f"expected a file that may be written, got {path}, which is read-only")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".draft-") as folder:
        draft = Path(folder) / path.name
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)


@dataclass
class Output:
    """Where a result goes: a new or empty file, an earlier output of the same kind, or a pipe or device.

    Anything else is refused at once, before the work is done, and again when writing.
    """

    option: str
    path: Path
    kind: str  # such as "a bundle"
    is_of_kind: Callable[[bytes], bool]

    def __post_init__(self) -> None:
        self._refuse_other_files()

    @property
    def is_replaceable(self) -> bool:
        """False for what can only be added to. /dev/stdout and /dev/fd/N count, even when they lead to a file."""
        if not self.path.exists():
            return True
        is_descriptor = self.path.parent.resolve() == Path("/dev/fd").resolve() or self._standard_descriptor()
        return self.path.is_file() and not is_descriptor

    def reporting(self) -> contextlib.AbstractContextManager[object]:
        """Sends what is printed to standard error, if standard output is where the result goes."""
        is_taken = self.path.exists() and self._standard_descriptor() == 1 and not os.isatty(1)
        return contextlib.redirect_stdout(sys.stderr if is_taken else sys.stdout)

    def _standard_descriptor(self) -> int | None:
        return next((number for number in (1, 2) if os.path.samestat(self.path.stat(), os.fstat(number))), None)

    def _refuse_other_files(self) -> None:
        if self.path.is_dir():
            raise CommandError(f"{self.option}: expected a file name, got the folder {self.path}")
        if (ancestor := next(folder for folder in self.path.absolute().parents if folder.exists())).is_file():
            raise CommandError(f"{self.option}: expected a folder at {ancestor}, got a file")
        size = self.path.stat().st_size if self.path.exists() and self.is_replaceable else 0
        if size and not (size <= _MAX_OUTPUT_BYTES and self.is_of_kind(self.path.read_bytes())):
            raise CommandError(
                f"{self.option}: expected a new file or {self.kind} to replace, got {self.path}, which holds "
                "something else and was left as it is"
            )

    def write(self, content: bytes) -> None:
        self._refuse_other_files()
        if self.is_replaceable:
            with replacing(self.path) as draft:
                draft.write_bytes(content)
            return
        sys.stdout.flush()
        number = self._standard_descriptor()  # opened again, it would have a position of its own in a file
        with open(os.dup(number), "wb") if number else self.path.open("ab") as file:
            file.write(content)
