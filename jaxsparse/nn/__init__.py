"""Flax NNX layers for sparse tensors."""

from jaxsparse.nn.activation import relu
from jaxsparse.nn.capacity import calibrate, get_capacities, set_capacities
from jaxsparse.nn.conv import ConvTranspose, InverseConv, StridedConv, SubmanifoldConv
from jaxsparse.nn.norm import BatchNorm

__all__ = [
    "BatchNorm",
    "ConvTranspose",
    "InverseConv",
    "StridedConv",
    "SubmanifoldConv",
    "calibrate",
    "get_capacities",
    "relu",
    "set_capacities",
]
