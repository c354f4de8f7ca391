"""The emulated GPU: it runs launches on torch's tensors, and remembers what they did."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from mixed_mla_cli.emulator.abi import Grid
from mixed_mla_cli.emulator.errors import EmulationError
from mixed_mla_cli.emulator.hazards import Hazard
from mixed_mla_cli.emulator.kernel import Kernel
from mixed_mla_cli.emulator.launch import Launch
from mixed_mla_cli.emulator.memory import Buffer
from mixed_mla_cli.emulator.scheduler import Schedule, run_kernel
from mixed_mla_cli.emulator.torch_device import storage_at
from mixed_mla_cli.errors import describe_error

_parsed_kernel = functools.lru_cache(32)(Kernel)


@dataclass
class Gpu:
    """Its settings may be changed between launches."""

    schedule: Schedule = Schedule()
    edit: Callable[[str], str] | None = None  # changes each Triton kernel's assembly before it runs
    on_progress: Callable[[], None] = lambda: None  # called now and then during a launch
    launches: list[Launch] = field(default_factory=list)
    error: EmulationError | None = None  # the first, which host code may have caught

    @property
    def hazards(self) -> list[Hazard]:
        return [hazard for launch in self.launches for hazard in launch.hazards]

    def load(self, name: str, assembly: str) -> Kernel:
        return _parsed_kernel(name, self.edit(assembly) if self.edit else assembly)

    def launch(
        self, kernel: Kernel, grid: Grid, waves: int, arguments: bytes, pointers: dict[str, int], lds_bytes: int = 0
    ) -> Launch:
        """The kernel may touch the allocations that `pointers` point into. Their names appear in hazards."""
        storages = {name: storage for name, at in pointers.items() if (storage := storage_at(at)) is not None}
        buffers = [Buffer(storage.data_ptr(), storage.nbytes(), name) for name, storage in storages.items()]
        buffers.reverse()  # an allocation keeps the last name that it is given
        options: dict[str, Any] = {"lds_bytes": lds_bytes, "schedule": self.schedule, "on_progress": self.on_progress}
        try:
            launch = run_kernel(kernel, grid, waves, arguments, buffers, **options)
        except EmulationError:
            raise
        except Exception as error:  # the kernel's own faults are hazards, so this one is the emulator's
            raise EmulationError(f"the emulator failed on {kernel.name}: {describe_error(error)}") from error
        self.launches.append(launch)
        return launch

    @contextlib.contextmanager
    def keeping_errors(self) -> Iterator[None]:
        """Host code that falls back on any exception must not turn what could not be emulated into a pass."""
        try:
            yield
        except EmulationError as error:
            self.error = self.error or error
            raise

    def raise_kept_error(self) -> None:
        if self.error:
            raise self.error
