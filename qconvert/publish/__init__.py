"""Giving an output its final name only once it is whole."""

from qconvert.publish.destination import Destination
from qconvert.publish.drive import require_space

__all__ = ["Destination", "require_space"]
