"""Merge LoRA adapters into quantized bases and write safetensors, GGUF or Ollama in one pass."""
