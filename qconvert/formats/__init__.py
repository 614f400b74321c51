"""File formats, as bytes. Nothing here knows a model."""
