"""The private parts of Python that tabload uses, mostly of `multiprocessing`. They may change."""

from __future__ import annotations

import contextlib
import multiprocessing
import opcode
import sys
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import context, forkserver, reduction, resource_tracker, util
from types import FrameType, SimpleNamespace
from typing import Any

_UNPACK_SEQUENCE = opcode.opmap["UNPACK_SEQUENCE"]


def calling_frame() -> FrameType:
    """The frame of the function that called the one that calls this."""
    return sys._getframe(2)


def is_unpacking(frame: FrameType) -> bool:
    """Whether the frame is in the middle of an assignment such as `x, y = value`."""
    return frame.f_code.co_code[frame.f_lasti] == _UNPACK_SEQUENCE


def finalize(owner: object, function: Callable[[], None]) -> Callable[[], Any]:
    """Like `weakref.finalize`, but it does nothing in a fork.

    At exit, it runs before multiprocessing terminates the child processes.
    """
    return util.Finalize(owner, function, exitpriority=10)


def disown(processes: Iterable[Any]) -> None:
    """Keep multiprocessing from terminating these processes when this one exits."""
    multiprocessing.process._children.difference_update(processes)  # type: ignore[attr-defined]


def is_importing_main() -> bool:
    """Whether this is a new process that is still running its parent's main module again."""
    return getattr(multiprocessing.current_process(), "_inheriting", False)


def start_resource_tracker() -> None:
    """Start it now, and not along with the first process. This unblocks SIGINT."""
    resource_tracker.ensure_running()


def start_fork_server(preload: tuple[str, ...]) -> None:
    """Start the server, if it is not running. It imports the user's modules, then `preload`.

    It never imports the main module, where a polars query would deadlock every worker.
    """
    users = forkserver._forkserver._preload_modules  # type: ignore[attr-defined]
    kept = [name for name in users if name not in ("__main__", *preload)]
    multiprocessing.set_forkserver_preload([*kept, *preload])
    forkserver.ensure_running()


def is_fork_server() -> bool:
    """Whether this process is the fork server, or was forked from it."""
    return any("from multiprocessing.forkserver import main" in word for word in sys.orig_argv)


def fork_server_address() -> str | None:
    """The path of the fork server's socket."""
    return forkserver._forkserver._forkserver_address  # type: ignore[attr-defined,no-any-return]


def handle_for_child(descriptor: Callable[[], int]) -> Any:
    """While a new process's arguments are pickled, a handle whose `detach()` is `descriptor()`.

    At any other time no descriptor can be passed on, and this returns None.
    """
    return None if context.get_spawning_popen() is None else reduction.DupFd(descriptor())


def process_reducers() -> dict[type, Any]:
    """How multiprocessing pickles connections, sockets and shared memory."""
    return dict(reduction.ForkingPickler._extra_reducers)  # type: ignore[attr-defined]


@contextlib.contextmanager
def pickling_for_child(make_handle: Callable[[int], Any]) -> Iterator[None]:
    """Pose as a process that is being started, since locks and queues pickle for nothing else.

    Each of their descriptors is pickled as `make_handle(descriptor)`, which needs a `detach()`.
    """
    popen: Any = SimpleNamespace(duplicate_for_child=int, DupFd=make_handle)
    context.set_spawning_popen(popen)
    try:
        yield
    finally:
        context.set_spawning_popen(None)
