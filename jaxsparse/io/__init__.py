"""Point files: PLY, PCD, LAS and LAZ, raw sweeps, NumPy arrays and text."""

from jaxsparse.io._cloud import PointCloud
from jaxsparse.io._files import read_points, write_points

__all__ = ["PointCloud", "read_points", "write_points"]
