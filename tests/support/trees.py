"""Comparing folders before and after a run."""

import hashlib
import os


def snapshot(folder):
    """Every name under `folder`, hidden ones included, with a file's digest or a link's target."""

    def state(path):
        if path.is_symlink():
            return os.readlink(path)
        return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else "folder"

    return {path.relative_to(folder).as_posix(): state(path) for path in folder.rglob("*")}
