"""What is asked of the drive that an output goes to: space, syncing and permissions. And words for its failures."""

import errno
import os
import shutil
import stat
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from qconvert.base.errors import Refusal, refusal
from qconvert.base.units import show_bytes

# How network and FUSE drives say that they lack a feature.
UNSUPPORTED = {errno.EINVAL, errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}

_ACL = "system.posix_acl_access"
_MORE_SPACE = "free some space, or choose another drive"


def missing_folders(folder: Path) -> list[Path]:
    """`folder` and its parents as far as they do not exist, innermost first."""
    return [path for path in (folder, *folder.parents) if not os.path.exists(path)]


def nearest_folder(folder: Path) -> Path:
    """`folder`, or the innermost of its parents that exists."""
    missing = missing_folders(folder.absolute())
    return missing[-1].parent if missing else folder


def require_space(folder: Path, size: int, purpose: str) -> None:
    """Refuse unless the drive of `folder`, which need not exist yet, has `size` bytes free."""
    usage = shutil.disk_usage(nearest_folder(folder))
    if usage.total and usage.free < size:  # mounted buckets report no size at all
        message = f"not enough space in `{folder}` for {purpose}"
        expected = f"{show_bytes(size)} free"
        raise refusal("disk-full", message, _MORE_SPACE, expected=expected, found=show_bytes(usage.free))


def require_writable(folder: Path) -> None:
    """Raise what writing into `folder`, which need not exist yet, would."""
    existing = nearest_folder(folder)
    if not existing.is_dir():
        raise OSError(errno.ENOTDIR, f"`{existing}` is not a folder")
    if not os.access(existing, os.W_OK):
        raise OSError(errno.EACCES, "its folder cannot be written to")


def write_failure(output: Path, error: OSError) -> Refusal:
    message = f"cannot write `{output}`: {error.strerror or error}"
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return refusal("disk-full", message, _MORE_SPACE)
    if error.errno == errno.EFBIG:
        hint = "choose another drive, or ask for smaller files with `--max-shard-size` or `--split-max-size`"
        return refusal("file-too-large", message, hint)
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        return refusal("output-not-writable", message, "choose a place that you may write to with `-o`")
    return refusal("write-failed", message, "check the path and its drive, or choose another with `-o`")


def sync(path: Path) -> None:
    """Wait until a file's bytes, or a folder's names, are on the drive."""
    if path.is_dir() and (sys.platform == "win32" or not os.access(path, os.R_OK)):
        return  # such a folder cannot be opened
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def keep_permissions(staging: Path, names: Sequence[str], folder: Path, replaced: Sequence[str]) -> None:
    """Open each file to the same people as the one that it replaces, or else as one with its suffix."""
    by_suffix = {Path(name).suffix: name for name in replaced}
    for name in names:
        old = name if name in replaced else by_suffix.get(Path(name).suffix)
        if old and not (folder / old).is_symlink():  # a link's target, as in git-annex, is often read-only
            _copy_permissions(folder / old, staging / name)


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
