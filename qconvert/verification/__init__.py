"""The checks that answer `verify`, `inspect` and `diff`, and that guard every output."""
