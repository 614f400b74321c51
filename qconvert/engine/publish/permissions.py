"""A file that replaces another is open to the same people."""

import os
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

_ACL = "system.posix_acl_access"


def keep_permissions(staging: Path, names: Sequence[str], folder: Path, replaced: Sequence[str]) -> None:
    """A file with no namesake, such as a shard of a new split, follows a replaced file with its suffix."""
    by_suffix = {Path(name).suffix: name for name in replaced}
    for name in names:
        model = name if name in replaced else by_suffix.get(Path(name).suffix)
        if model and not (folder / model).is_symlink():  # a link's target, as in git-annex, is often read-only
            _copy_permissions(folder / model, staging / name)


def _copy_permissions(source: Path, target: Path) -> None:
    """Each step is skipped where the drive or the user's rights do not allow it."""
    status = source.stat()
    mode = stat.S_IMODE(status.st_mode)
    if sys.platform != "win32":
        for owner in (-1, status.st_uid):  # only root may give a file away
            with suppress(OSError):
                os.chown(target, owner, status.st_gid)
        if target.stat().st_gid != status.st_gid:
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3  # another group gets no more than everyone had
    if sys.platform == "linux":
        with suppress(OSError):
            os.setxattr(target, _ACL, os.getxattr(source, _ACL))
    with suppress(OSError):
        os.chmod(target, mode)
