"""LoRA adapters: reading them, and merging them into a checkpoint's lazy tensors."""

from qconvert.adapters.adapter import Adapter, is_adapter, open_adapter, open_adapter_at
from qconvert.adapters.merge import merge_adapters

__all__ = ["Adapter", "is_adapter", "merge_adapters", "open_adapter", "open_adapter_at"]
