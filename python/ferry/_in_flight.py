"""Keeps the arrays of non-blocking copies alive until the copies have ended."""

import threading
import time

from ferry import _core, _messages
from ferry._core import PendingCopy

_POLL_SECONDS = 0.002

_lock = threading.Lock()
# Each copy, with its GPU.
_copies: dict[PendingCopy, int] = {}
_watcher: threading.Thread | None = None


def keep(copy: PendingCopy, device: int) -> None:
    """Takes over a copy that nobody will wait for."""
    global _watcher
    with _lock:
        try:
            if _watcher is None or not _watcher.is_alive():
                _watcher = threading.Thread(target=_watch, name="ferry-release", daemon=True)
                _watcher.start()
            _copies[copy] = device
            return
        except RuntimeError:  # Python is ending, or the process may have no more threads.
            pass
    copy.wait()


def _release_ended() -> None:
    for copy, device in _copies.copy().items():
        try:
            # A new thread is on GPU 0, where CUDA would otherwise start a context for it.
            _core.set_device(device)
            if not copy.done():
                continue
        except Exception as error:
            del _copies[copy]
            _messages.warn(f"ferry: a non-blocking copy failed: {error}")
        else:
            del _copies[copy]


def _watch() -> None:
    global _watcher
    while True:
        time.sleep(_POLL_SECONDS)
        # Releasing an array can run any code, so it happens outside the lock.
        _release_ended()
        with _lock:
            if not _copies:
                _watcher = None
                return
