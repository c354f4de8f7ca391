"""Every main loop. A bundle leaves out those of other architectures."""

from typing import Any

from mixed_mla.kernels.common.variant import Variant
from mixed_mla.kernels.gfx950.variant import CDNA4CombineVariant, CDNA4Variant
from mixed_mla.kernels.portable.variant import PortableVariant
from mixed_mla.kernels.sm90.variant import HopperVariant

MAIN_LOOPS: tuple[type[Variant], ...] = (HopperVariant, CDNA4Variant, PortableVariant)
COMBINES: dict[str, Any] = {"gfx950": CDNA4CombineVariant}  # chips with a second launch of their own
