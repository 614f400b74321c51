"""Merge LoRA adapters into quantized bases and write safetensors, GGUF or Ollama in one pass.

Each command is a function of the same name, which returns a report, prints nothing, and raises `Refusal`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from qconvert.base.version import VERSION

__version__ = VERSION

if TYPE_CHECKING:
    from qconvert.base.errors import Problem, Refusal
    from qconvert.base.reports import Conversion
    from qconvert.base.warning import ConversionWarning
    from qconvert.cli.console import ProgressBar
    from qconvert.commands.diff import diff
    from qconvert.commands.gguf import gguf
    from qconvert.commands.inspect import inspect
    from qconvert.commands.merge import dequantize, merge
    from qconvert.commands.ollama import ollama
    from qconvert.commands.verify import verify
    from qconvert.verification.reports import Comparison, Inspection, Verification
else:
    # Loaded on first use, so that `--help` needs none of them and a command needs only its own.
    _HOMES = {
        "merge": "commands.merge", "dequantize": "commands.merge", "gguf": "commands.gguf", "ollama": "commands.ollama",
        "verify": "commands.verify", "inspect": "commands.inspect", "diff": "commands.diff",
        "Verification": "verification.reports", "Inspection": "verification.reports", "Conversion": "base.reports",
        "Comparison": "verification.reports", "Problem": "base.errors", "Refusal": "base.errors",
        "ProgressBar": "cli.console", "ConversionWarning": "base.warning",
    }  # fmt: skip

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "Comparison", "Conversion", "ConversionWarning", "Inspection", "Problem", "ProgressBar", "Refusal", "Verification",
    "dequantize", "diff", "gguf", "inspect", "merge", "ollama", "verify",
]  # fmt: skip
