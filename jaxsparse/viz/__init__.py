"""Pictures of tensors, point clouds and kernel maps. They need the ``viz`` extra."""

from jaxsparse.viz._plots import birds_eye, kernel_map, slices
from jaxsparse.viz._view import View, view

__all__ = ["View", "birds_eye", "kernel_map", "slices", "view"]
