"""Ollama bundles: the Modelfile, the prompt format that goes in it, and the server that takes it."""
