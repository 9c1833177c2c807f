"""Uploads a loader's next batches while the GPU computes."""

import atexit
import contextlib
import operator
import os
import queue
import threading
from collections.abc import Generator, Iterable, Iterator
from typing import Any, Final

from ferry import _copy, _core, _dtypes, _frameworks, _nest, _places, _views
from ferry._core import Kind
from ferry._frameworks import Framework

_SECONDS_TO_WAIT_FOR_LOADER: Final = 5.0


class _Uploader:
    """The thread that draws batches and uploads them.

    It draws one for each ticket. A ticket marks the consumer's work so far, and the upload waits
    for that, or a loop that queues work faster than the GPU runs it would fill the GPU.
    """

    def __init__(self, batches: Iterator[Any], maker: Framework, device: int, dtype: Any) -> None:
        self._batches = batches
        self._maker = maker
        self._device = device
        self._dtype = dtype
        self._lane = maker.upload_lane(device)
        self._tickets: queue.SimpleQueue[_core.Mark | None] = queue.SimpleQueue()
        # Each is a batch with the arrays made for it, or what ended the loader.
        self._ready: queue.SimpleQueue[tuple[Any, set[int]] | BaseException] = queue.SimpleQueue()
        self._uploading = threading.Lock()
        self._stopped = False
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="ferry.prefetch", daemon=True)

    def start(self, depth: int) -> None:
        for _ in range(depth):
            self._tickets.put(None)
        atexit.register(self.stop)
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
        batch, made = ready
        self._tickets.put(_core.Mark(self._maker.current_stream(self._device), self._device))
        hand_over = self._lane.hand_over
        return [_nest.rebuild(batch, lambda leaf: hand_over(leaf) if id(leaf) in made else leaf)]

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self._stopped = True
        self._tickets.put(None)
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

    def _serve(self) -> None:
        try:
            # A new thread is on GPU 0, and would take memory there.
            _core.set_device(self._device)
            while True:
                ticket = self._tickets.get()
                if self._stopped or not self._upload(next(self._batches), ticket):
                    return
        except BaseException as ending:
            self._ready.put(ending)

    def _upload(self, batch: Any, ticket: _core.Mark | None) -> bool:
        with self._uploading:
            if ticket is not None and not self._stopped:
                ticket.wait()
            if self._stopped:
                return False
            self._follow_producers(batch)
            [uploaded] = self._lane.run(
                lambda: _copy.copy_to_new(
                    [batch],
                    Kind.device,
                    self._maker,
                    device=self._device,
                    stream=self._lane.stream,
                    dtype=self._dtype,
                    follow_borrowers=True,
                )
            )
            made = {id(leaf) for leaf in _nest.leaves(uploaded) if _views.is_sent(leaf)}
            self._ready.put((uploaded, made))
            return True

    def _follow_producers(self, batch: Any) -> None:
        """Waits for a loader that computes on the GPU, before the lane hides its streams."""
        for leaf in _nest.leaves(batch):
            owner = _frameworks.owner_of(leaf)
            if owner and (device := owner.device_of(leaf)) is not None:
                _core.Mark(owner.current_stream(device), device).wait()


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

    A thread draws and uploads the batches, so the loader runs there. Each is complete when it
    arrives, for use on the stream that is current then. Values that are no arrays pass through,
    the loader's exceptions are raised in their turn, and leaving the loop stops the thread.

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
