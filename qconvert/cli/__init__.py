"""The command line. Nothing heavy is imported until a command runs."""

from qconvert.cli.process import main

__all__ = ["main"]
