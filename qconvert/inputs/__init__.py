"""Folders, the hub, packings and tokenizers: all give a `Checkpoint`."""
