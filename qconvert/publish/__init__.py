"""Giving an output its final name only once it is whole."""

from qconvert.publish.destination import Destination
from qconvert.publish.drive import require_space
from qconvert.publish.earlier import Contents

__all__ = ["Contents", "Destination", "require_space"]
