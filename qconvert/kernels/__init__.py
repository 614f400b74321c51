"""The numeric inner loops, compiled by numba. Import a module here only when about to run it."""
