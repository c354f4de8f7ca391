"""What the emulator raises."""

from mixed_mla_cli.errors import CommandError


class EmulationError(CommandError):
    """The emulator cannot run something. That says nothing about whether the kernel is right."""


class UnknownInstruction(EmulationError):
    """An opcode, operand or modifier that has no model."""
