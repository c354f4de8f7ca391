"""What gfx950's instructions do, after AMD's CDNA4 instruction set manual.

To add one, add a line to its family's table, or a function under `@decodes`, and a case to tests/emulator/.
"""

import functools

from mixed_mla_cli.emulator.assembly import Instruction
from mixed_mla_cli.emulator.isa import (  # noqa: F401 (each registers its decoders)
    control,
    convert,
    cross_lane,
    lds,
    matrix,
    packed,
    scalar,
    vector,
    vmem,
)
from mixed_mla_cli.emulator.isa.operation import DECODERS, Decoder, Operation


@functools.cache
def _decoder_for(opcode: str) -> tuple[Decoder, tuple[str | None, ...]]:
    for pattern, decoder in DECODERS:
        if match := pattern.fullmatch(opcode):
            return decoder, match.groups()
    raise NotImplementedError("its opcode")


def decode(instruction: Instruction) -> Operation:
    """Raises NotImplementedError with the part that has no model."""
    decoder, groups = _decoder_for(instruction.opcode)
    decoded = decoder(instruction, *groups)
    if ignored := instruction.modifiers.keys() - instruction.consumed:
        raise NotImplementedError(f"its modifier {min(ignored)}")
    return decoded if isinstance(decoded, Operation) else Operation(decoded)
