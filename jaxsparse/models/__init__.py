"""The field's standard networks, as Flax NNX modules."""

from jaxsparse.models.minkunet import MinkUNet, MinkUNet14, MinkUNet18, MinkUNet34

__all__ = [
    "MinkUNet",
    "MinkUNet14",
    "MinkUNet18",
    "MinkUNet34",
]
