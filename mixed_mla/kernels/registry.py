"""Every main loop. A bundle leaves out those of other architectures."""

from mixed_mla.kernels.common.variant import Variant
from mixed_mla.kernels.gfx950.variant import CDNA4Variant
from mixed_mla.kernels.portable.variant import PortableVariant
from mixed_mla.kernels.sm90.variant import HopperVariant

MAIN_LOOPS: tuple[type[Variant], ...] = (HopperVariant, CDNA4Variant, PortableVariant)
