"""Sparse convolution on voxels and point clouds for JAX."""
