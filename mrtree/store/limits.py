"""Messages for a store that cannot be used: it is damaged, or it has met a limit of the system."""

from __future__ import annotations

import errno
import os
import resource

from mrtree import text
from mrtree.errors import DamagedStore, MrtreeError

_MOUNTS = "/proc/self/mountinfo"
_NETWORK_FILE_SYSTEMS = frozenset({"nfs", "nfs4", "cifs", "smb3", "smbfs", "fuse.sshfs"})


def damaged(folder: str, how: str) -> DamagedStore:
    """Return the error for a store that does not hold what was written to it."""
    id = os.path.basename(folder)
    return DamagedStore(
        f"the store of {id} is damaged: {how}. Its inputs and outputs are not affected.\n"
        f"Start over: add --fresh to the run command, or run: mrtree rm {id}"
    )


def soft_limit(kind: int) -> int | None:
    """Return this process's limit on a resource, or None if it has none."""
    limit = resource.getrlimit(kind)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def cause(number: int | None) -> str | None:
    """Name the limit of the system that an errno stands for, or return None if it stands for none."""
    if number == errno.ENOSPC:
        return "the disk is full"
    if number == errno.EDQUOT:
        return "the disk quota is used up"
    if number == errno.ENFILE:
        return "the system has too many open files"
    if number == errno.EMFILE:
        return f"the limit of {soft_limit(resource.RLIMIT_NOFILE)} open files (ulimit -n) is reached"
    if number == errno.EFBIG and (size := soft_limit(resource.RLIMIT_FSIZE)) is not None:
        return f"a file has reached the size limit of {text.size(size)} (ulimit -f)"
    if number == errno.ENOMEM and (size := soft_limit(resource.RLIMIT_AS)) is not None:
        return f"the address space limit of {text.size(size)} (ulimit -v) is reached"
    return None


def unusable(folder: str, verb: str, error: OSError) -> MrtreeError:
    """Return the error for a system call on the store that failed."""
    return MrtreeError(f"cannot {verb} the store in {folder}: {cause(error.errno) or error.strerror}")


def refuse_network_file_system(folder: str) -> None:
    """Raise if `folder` is on a file system where LMDB can corrupt its file. Only Linux tells the type."""
    device = os.stat(folder).st_dev
    if os.major(device):  # a local block device
        return
    try:
        with open(_MOUNTS, errors="replace") as file:
            mounts = [line.split() for line in file]
    except OSError:
        return
    for words in mounts:
        kind = words[words.index("-") + 1]
        if words[2] == f"0:{os.minor(device)}" and kind in _NETWORK_FILE_SYSTEMS:
            raise MrtreeError(
                f"{folder} is on a network file system ({kind}), where a job's store is not safe.\n"
                "Choose a folder on a local disk with --state-dir, or set MRTREE_STATE_DIR. "
                "Inputs and outputs can stay where they are."
            )
