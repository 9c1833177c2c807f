"""Snapshots in host memory, and the thread that writes one while the program goes on."""

import copy
import dataclasses
import functools
import math
import os
import threading
import weakref
from typing import Final

from ferry import _core, _messages, _sharing
from ferry._core import Call, Kind, View
from ferry._saving import FilePlan

_ALIGNMENT: Final = 256
# A state that grows a little at each save, as with a history of losses, then fits for a while.
_SPARE_SHARE: Final = 64


@dataclasses.dataclass
class _Outcome:
    """How one write ends. It outlives the write's `PendingSave`."""

    path: bytes
    ended: threading.Event = dataclasses.field(default_factory=threading.Event)
    error: Exception | None = None
    reported: bool = False

    def warn_if_unreported(self) -> None:
        if self.error is not None and not self.reported:
            self.reported = True
            path = os.fsdecode(self.path)
            _messages.warn(f"ferry.save_async: '{path}' was not saved: {self.error}")


class PendingSave:
    """A file that is being written, from `save_async`. The write goes on if this is deleted."""

    __slots__ = ("__weakref__", "_outcome")

    def __init__(self, outcome: _Outcome) -> None:
        """Not for users: `save_async` makes these."""
        self._outcome = outcome
        # This also runs at exit, after Python has waited for the writer.
        weakref.finalize(self, outcome.warn_if_unreported)

    def done(self) -> bool:
        """Whether the write has ended. Only `wait` says whether it succeeded."""
        return self._outcome.ended.is_set()

    def wait(self) -> None:
        """Waits until the file is on disk. Ctrl-C ends only the wait.

        Raises:
            OSError, ValueError: As `save` would have, each time that this is called.
        """
        outcome = self._outcome
        outcome.ended.wait()
        if outcome.error is not None:
            outcome.reported = True
            # The kept error would gain a traceback, and so keep the caller's variables alive.
            raise copy.copy(outcome.error)


class _Writer:
    """The process's one snapshot. Saves take turns with it, which also keeps them in order."""

    def __init__(self) -> None:
        # A signal handler that saves may interrupt a save on the same thread.
        self._turn = threading.RLock()
        self._is_starting = False
        self._latest: _Outcome | None = None
        self._memory: View | None = None
        self._memory_serves_gpus = False

    def start(self, call: Call, plan: FilePlan, path: bytes) -> PendingSave:
        """Copies the plan's arrays to the snapshot, and starts a thread that writes them."""
        with self._turn:
            if self._is_starting:
                return self._write_now(call, plan, path)
            try:
                self._is_starting = True
                return self._write_later(call, plan, path)
            finally:
                self._is_starting = False

    def _wait_for_latest(self) -> None:
        if self._latest is not None:
            self._latest.ended.wait()
            self._latest.warn_if_unreported()

    def _write_now(self, call: Call, plan: FilePlan, path: bytes) -> PendingSave:
        """Leaves the snapshot alone, since the interrupted save may be filling it."""
        self._wait_for_latest()
        plan.write(call, path)
        outcome = _Outcome(path)
        outcome.ended.set()
        return PendingSave(outcome)

    def _write_later(self, call: Call, plan: FilePlan, path: bytes) -> PendingSave:
        self._wait_for_latest()
        snapshot = self._take_snapshot(call, plan)
        # On the caller's stream, the writer would wait for the training that follows.
        own_call = Call(_writer_stream(call.device).handle, call.device, True)
        # The program may change its directory before the file is opened.
        outcome = _Outcome(path if os.path.isabs(path) else os.path.join(os.getcwdb(), path))
        pending = PendingSave(outcome)
        if not threading.main_thread().is_alive():
            # Python is ending, and would not wait for a new thread.
            _write(own_call, snapshot, pending)
            pending.wait()
            return pending
        arguments = own_call, snapshot, pending
        thread = threading.Thread(target=_write, args=arguments, name="ferry-save", daemon=False)
        try:
            thread.start()
        finally:
            # Ctrl-C can interrupt `start` after the thread has begun.
            if thread in threading.enumerate() or outcome.ended.is_set():
                self._latest = outcome
        return pending

    def _take_snapshot(self, call: Call, plan: FilePlan) -> FilePlan:
        offsets, end = [], 0
        for _, view, dtype in plan.arrays:
            offsets.append(end)
            size = math.prod(view.shape) * _sharing.size_of(dtype)
            end += -(-size // _ALIGNMENT) * _ALIGNMENT
        from_gpu = any(view.device is not None for _, view, _ in plan.arrays)
        memory = self._memory_for(max(end, _ALIGNMENT), from_gpu, call.device)
        copies, pairs = [], []
        for (name, view, dtype), offset in zip(plan.arrays, offsets, strict=True):
            part = _core.retyped(memory, offset, dtype, view.shape)
            copies.append((name, part, dtype))
            pairs.append((view, part))
        call.copy(pairs)
        return FilePlan(copies, plan.metadata)

    def _memory_for(self, size: int, from_gpu: bool, device: int) -> View:
        fits = self._memory is not None and self._memory.shape[0] >= size
        if self._memory is not None and fits and (self._memory_serves_gpus or not from_gpu):
            return self._memory
        self._memory = None
        shape = [size + size // _SPARE_SHARE]
        try:
            self._memory = View.new(Kind.pinned if from_gpu else Kind.host, "uint8", shape, device)
        except MemoryError:
            # Past the budget for pinned memory, the copy goes through the staging ring.
            self._memory = View.new(Kind.host, "uint8", shape, None)
        self._memory_serves_gpus = from_gpu
        return self._memory

    def wait_for(self, path: bytes) -> None:
        """Waits for a write to this file, so that it cannot replace a later one."""
        latest = self._latest
        if latest is None or latest.ended.is_set():
            return
        if os.path.realpath(latest.path) == os.path.realpath(path):
            latest.ended.wait()

    def release_memory(self) -> None:
        """Lets go of the snapshot, unless a save is using it."""
        if self._turn.acquire(blocking=False):
            try:
                is_written = self._latest is None or self._latest.ended.is_set()
                if is_written and not self._is_starting:
                    self._memory = None
            finally:
                self._turn.release()

    def forget_parent(self) -> None:
        """A forked child has none of its parent's threads, so it must not wait for them."""
        if self._latest is not None:
            self._latest.reported = True
        self._turn, self._is_starting, self._latest = threading.RLock(), False, None


@functools.cache
def _writer_stream(device: int) -> _core.Stream:
    return _core.Stream(device)


def _write(call: Call, snapshot: FilePlan, pending: PendingSave) -> None:
    """Holds `pending`, so that one that the user has dropped reports only after the write."""
    outcome = pending._outcome
    try:
        # A new thread is on GPU 0, where CUDA would otherwise start a context for it.
        _core.set_device(call.device)
        snapshot.write(call, outcome.path)
    except Exception as error:
        # The traceback would keep `pending` alive, and the warning with it.
        outcome.error = error.with_traceback(None)
    finally:
        # The next save may replace the snapshot's memory, and must not find it held here.
        snapshot.arrays.clear()
        outcome.ended.set()


WRITER: Final = _Writer()
os.register_at_fork(after_in_child=WRITER.forget_parent)
