"""Inter-process locks, also on network file systems without `flock`."""

import errno
import tempfile
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, lock_descriptor

LEASE_SECONDS = 20.0
_NO_TIMEOUT = -1
_FLOCK_UNSUPPORTED = {errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524}  # 524 is the kernel's ENOTSUPP.


def create_lock(path: Path, blocking: bool = True) -> BaseFileLock:
    """Return an unacquired lock on `path`, creating its directory.

    Without `flock`, the lock is a lease file that its holder refreshes. The lease of a killed process expires
    after `LEASE_SECONDS`, so a non-blocking lock waits that long before it raises `filelock.Timeout`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryFile(prefix=".", dir=path.parent) as probe_file:
            lock_descriptor(probe_file.fileno(), blocking=False)
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED:
            raise
        timeout = _NO_TIMEOUT if blocking else 1.25 * LEASE_SECONDS
        return SoftFileLease(path.with_name(f"{path.name}.lease"), lease_duration=LEASE_SECONDS, timeout=timeout)
    return FileLock(path, timeout=_NO_TIMEOUT if blocking else 0)
