"""Uploads a loader's next batches while the GPU computes."""

import atexit
import contextlib
import functools
import operator
import os
import queue
import threading
import weakref
from collections.abc import Generator, Iterable, Iterator
from typing import Any, Final, NamedTuple

from ferry import _copy_new, _core, _dtypes, _frameworks, _places, _structure, _views
from ferry._core import Kind, Mark
from ferry._frameworks import Framework
from ferry._structure import Structure
from ferry._upload_streams import HandOver, upload_stream

_SECONDS_TO_WAIT_FOR_LOADER: Final = 5.0


class _Uploaded(NamedTuple):
    batch: Any
    hand_overs: list[HandOver]
    unopened: dict[type, str]


class _Uploader:
    """Draws batches and uploads them, on a thread of its own.

    The thread draws one batch for each request. A request marks the consumer's work so far, and
    the upload waits for it, since that work may write the batch. Waiting also keeps a loop that
    queues work faster than the GPU runs it from filling the GPU.

    Only the consumer's generator owns this object. The loader may refer back to that generator,
    so a strong reference from the idle thread or from `atexit` would keep them all alive.
    """

    def __init__(self, batches: Iterator[Any], maker: Framework, device: int, dtype: Any) -> None:
        self._batches = batches
        self._maker = maker
        self._device = device
        self._dtype = dtype
        self._side = upload_stream(maker, device)
        self._earlier_work = self._mark_current_streams()
        self._requests: queue.SimpleQueue[list[Mark]] = queue.SimpleQueue()
        # Each is a batch, or what ended the loader.
        self._ready: queue.SimpleQueue[_Uploaded | BaseException] = queue.SimpleQueue()
        self._warned_of: set[type] = set()
        self._uploading = threading.Lock()
        self._stopped = False
        self._process = os.getpid()
        self._stop_at_exit = functools.partial(_stop_if_alive, weakref.ref(self))
        self._thread = threading.Thread(
            target=_serve,
            args=(weakref.ref(self), self._requests),
            name="ferry.prefetch",
            daemon=True,
        )

    def _mark_current_streams(self) -> list[Mark]:
        """The work on this thread's current streams, which another thread cannot find."""
        streams = {(self._maker.current_stream(self._device), self._device)}
        for framework in _frameworks.loaded():
            for device in range(_core.device_count()):
                # Threads share the default stream, and a mark would start an unused GPU.
                if (stream := framework.current_stream(device)) != _places.LEGACY_STREAM:
                    streams.add((stream, device))
        return [Mark(stream, device) for stream, device in streams]

    def start(self, depth: int) -> None:
        self._earlier_work += self._mark_current_streams()
        for _ in range(depth):
            self._requests.put([])
        atexit.register(self._stop_at_exit)
        self._thread.start()

    def take(self) -> list[Any]:
        """The next batch, alone in a list, or no batch at the end."""
        if os.getpid() != self._process:
            raise RuntimeError("ferry.prefetch: its thread is not in this forked child; start anew")
        ready = self._ready.get()
        if isinstance(ready, StopIteration):
            return []
        if isinstance(ready, BaseException):
            try:
                raise ready
            finally:
                del ready  # Or its traceback would keep this frame, and the loader, in a cycle.
        self._requests.put(self._mark_current_streams())
        for hand_over in ready.hand_overs:
            hand_over()
        if new := [kind for kind in ready.unopened if kind not in self._warned_of]:
            self._warned_of.update(new)
            _structure.warn_unopened({kind: ready.unopened[kind] for kind in new})
        return [ready.batch]

    def stop(self) -> None:
        atexit.unregister(self._stop_at_exit)
        self._stopped = True
        self._requests.put([])
        # The garbage collector may call this on any thread, and a forked child has no uploader.
        if threading.current_thread() is self._thread or os.getpid() != self._process:
            return
        with self._uploading:
            pass
        # A loader that is stuck cannot be stopped. Its thread ends as soon as it returns.
        self._thread.join(_SECONDS_TO_WAIT_FOR_LOADER)
        with contextlib.suppress(queue.Empty):
            while True:
                self._ready.get_nowait()
        self._ready.put(StopIteration())

    def serve(self, request: list[Mark]) -> bool:
        """Draws and uploads one batch, on the thread. Returns whether more may follow."""
        try:
            # A new thread is on GPU 0, and would take memory there.
            _core.set_device(self._device)
            # The loader itself may compute with what the consumer wrote before the loop.
            while self._earlier_work and not self._stopped:
                self._earlier_work.pop().wait()
            if self._stopped:
                return False
            batch = Structure(next(self._batches), "batch", expect_array=False)
            with self._uploading:
                while request and not self._stopped:
                    request.pop().wait()
                if not self._stopped:
                    self._ready.put(self._upload(batch))
        except BaseException as ending:
            self._ready.put(ending)
            return False
        return not self._stopped

    def _upload(self, batch: Structure) -> _Uploaded:
        self._wait_for_loaders_streams(batch)
        hand_overs: list[HandOver] = []
        with self._side.made_current():
            uploaded = _copy_new.copy_to_new(
                batch,
                Kind.device,
                self._maker,
                device=self._device,
                stream=self._side.stream,
                dtype=self._dtype,
                lend=functools.partial(self._side.lend, hand_overs),
            )
            if batch.movables:
                # An object's `.to()` may have queued kernels of its own.
                self._wait_for_frameworks()
        return _Uploaded(uploaded, hand_overs, batch.unopened)

    def _wait_for_loaders_streams(self, batch: Structure) -> None:
        """Waits for a loader that computes on the GPU, before the side stream hides its streams."""
        streams = set()
        for array in batch.arrays:
            owner = _frameworks.owner_of(array)
            if owner and (device := owner.device_of(array)) is not None:
                streams.add((owner.current_stream(device), device))
        for stream, device in streams:
            Mark(stream, device).wait()
        if batch.movables:
            self._wait_for_frameworks()

    def _wait_for_frameworks(self) -> None:
        for framework in _frameworks.loaded():
            Mark(framework.current_stream(self._device), self._device).wait()


def _serve(owner: "weakref.ref[_Uploader]", requests: "queue.SimpleQueue[list[Mark]]") -> None:
    while True:
        request = requests.get()
        uploader = owner()
        if uploader is None or not uploader.serve(request):
            return
        del uploader


def _stop_if_alive(owner: "weakref.ref[_Uploader]") -> None:
    if (uploader := owner()) is not None:
        uploader.stop()


def _run(uploader: _Uploader, depth: int) -> Generator[Any, None, None]:
    uploader.start(depth)
    try:
        # Popped, so that no name here keeps a batch that the consumer has finished with.
        while held := uploader.take():
            yield held.pop()
    finally:
        uploader.stop()


def prefetch(
    batches: Iterable[Any],
    depth: int = 2,
    *,
    device: Any = None,
    dtype: Any = None,
    like: Any = None,
) -> Generator[Any, None, None]:
    """Iterates over `batches` with their arrays on the GPU, uploading ahead while it computes.

    A thread draws and uploads the batches, so the loader runs there. It starts after the work on
    the caller's current streams. Each batch is complete when it arrives, for use on the stream
    that is current then. Values that are no arrays pass through, the loader's exceptions are
    raised in their turn, and leaving the loop stops the thread.

    The thread shares the global random generators with the loop. If both draw from them, seeded
    runs do not repeat; use `Prefetcher` for those.

    Args:
        batches: Any iterable, such as a DataLoader, of what `to_device` takes.
        depth: How many batches to keep ready.
        device: As for `to_device`.
        dtype: As for `to_device`.
        like: As for `to_device`.
    """
    if operator.index(depth) < 1:
        raise ValueError(f"ferry.prefetch: depth is {depth}, and must be at least 1")
    maker = _frameworks.for_like(like, _frameworks.FERRY)
    number = _views.begin_call([], None, _places.gpu_of(device), maker).device
    name = None if dtype is None else _dtypes.name_of(dtype)
    return _run(_Uploader(iter(batches), maker, number, name), depth)
