"""Merge LoRA adapters into quantized bases and write safetensors, GGUF or Ollama in one pass.

Each command is a function of the same name, which returns a report, prints nothing, and raises `Refusal`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from qconvert.checks.reports import Comparison, Inspection, Verification
    from qconvert.commands.diff import diff
    from qconvert.commands.gguf import gguf
    from qconvert.commands.inspect import inspect
    from qconvert.commands.merge import dequantize, merge
    from qconvert.commands.ollama import ollama
    from qconvert.commands.verify import verify
    from qconvert.console import ProgressBar
    from qconvert.errors import Problem, Refusal
    from qconvert.reports import Conversion
    from qconvert.warning import ConversionWarning
else:
    # Loaded on first use, so that `--help` needs none of them and a command needs only its own.
    _HOMES = {
        "merge": "commands.merge", "dequantize": "commands.merge", "gguf": "commands.gguf", "ollama": "commands.ollama",
        "verify": "commands.verify", "inspect": "commands.inspect", "diff": "commands.diff",
        "Conversion": "reports", "Verification": "checks.reports", "Inspection": "checks.reports",
        "Comparison": "checks.reports", "Problem": "errors", "Refusal": "errors", "ProgressBar": "console",
        "ConversionWarning": "warning",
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
