"""The private folders in which entries are written, and telling a live builder's from a dead one's.

Locks cannot tell, since on some file systems each machine sees only its own.
"""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from tabload.cache.checking import boot_id
from tabload.hashing import digest

UNFINISHED = ".building"
#: An entry's name, finished or not. The first release gave unfinished ones no owner.
NAME = re.compile(
    r"(?P<key>[0-9a-f]{32})"
    r"(?:(?:\.(?P<machine>[0-9a-f]{8})-(?P<pid>[1-9]\d{0,8})-[0-9a-f]{8})?\.building)?"
)
_HEARTBEAT_SECONDS = 30
_SILENT_SECONDS = 15 * 60


def private_path(directory: Path, key: str) -> Path:
    """A path that no other builder will ever use."""
    return directory / f"{key}.{_machine()}-{os.getpid()}-{secrets.token_hex(4)}{UNFINISHED}"


@contextlib.contextmanager
def heartbeat(folder: Path) -> Iterator[None]:
    """Keep the folder's time fresh, to show other machines that its builder is alive."""
    stopped = threading.Event()

    def beat() -> None:
        while not stopped.wait(_HEARTBEAT_SECONDS):
            with contextlib.suppress(OSError):
                os.utime(folder)

    thread = threading.Thread(target=beat, name="tabload-heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


def has_live_owner(folder: Path) -> bool:
    name = NAME.fullmatch(folder.name)
    if name is None or name["machine"] is None:
        return False
    try:
        if name["machine"] != _machine():
            return time.time() - folder.stat().st_mtime < _SILENT_SECONDS
        os.kill(int(name["pid"]), 0)  # sends no signal
    except (FileNotFoundError, ProcessLookupError):
        return False
    except PermissionError:  # another user's
        pass
    return True


def _machine() -> str:
    """Equal for processes that see the same process ids. Containers each have their own."""
    namespace = 0
    with contextlib.suppress(OSError):
        namespace = os.stat("/proc/self/ns/pid").st_ino
    return digest(socket.gethostname(), str(boot_id()), namespace, size=4).hex()
