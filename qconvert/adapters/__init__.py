"""LoRA adapters: reading them, and merging them into a checkpoint's lazy tensors."""

from qconvert.adapters.adapter import WEIGHT_FILES, Adapter, is_adapter, open_adapter
from qconvert.adapters.merge import merge_adapters

__all__ = ["WEIGHT_FILES", "Adapter", "is_adapter", "merge_adapters", "open_adapter"]
