"""The old names of core/lowrank.py."""

from qconvert.core.lowrank import LowRank as Factors
from qconvert.core.lowrank import product

__all__ = ["Factors", "product"]
