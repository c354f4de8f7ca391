"""Putting arguments into the forms that torch.compile can hand to an operator."""

from typing import Any

import numpy
import torch
from torch import Tensor


def traceable_scale(scale: Any, device: torch.device) -> Any:
    """A constant stays a number, and any other scale becomes a tensor on the device.

    The tracer makes a float symbolic once it has changed, and a NumPy scalar an array. As an operator's number either
    would need a compilation for each value, and as a CPU tensor it would be frozen into a CUDA graph.
    """
    from torch.fx.experimental.symbolic_shapes import has_static_value

    if isinstance(scale, (numpy.ndarray, numpy.generic)):
        scale = torch.as_tensor(scale)
    if isinstance(scale, Tensor):
        is_scalar = scale.numel() == 1 and scale.itemsize > 1
        return scale.detach().to(device, torch.float32) if is_scalar else scale
    if isinstance(scale, (int, float)) and not has_static_value(scale):
        return torch.ones((), dtype=torch.float32, device=device) * scale
    return scale


def traceable_hint(size: Any) -> Any:
    """A size that decides no result is left out if it is NumPy's, since the tracer cannot know its value."""
    return None if isinstance(size, (numpy.ndarray, numpy.generic)) else size


def as_bytes(tensor: Any) -> Any:
    """Inductor leaves alone any operator that is passed E8M0, and so cannot lower one that also writes a tensor."""
    return tensor.view(torch.uint8) if isinstance(tensor, Tensor) and tensor.dtype is torch.float8_e8m0fnu else tensor
