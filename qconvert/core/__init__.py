"""The lazy tensor, its views and updates, and the checkpoint and plan that are made of it."""
