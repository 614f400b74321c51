"""Each file here lists its `FAMILIES`, and the registry finds it."""
