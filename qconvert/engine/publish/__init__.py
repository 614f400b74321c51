"""Giving an output its final name only once it is whole."""

from qconvert.engine.publish.destination import Destination
from qconvert.engine.publish.drive import require_space
from qconvert.engine.publish.earlier import Contents

__all__ = ["Contents", "Destination", "require_space"]
