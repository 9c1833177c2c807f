"""A loader whose batches arrive on the GPU, and which draws them on the caller's thread."""

from collections.abc import Iterable, Iterator
from typing import Any

from ferry import _copy_new, _dtypes, _frameworks, _places, _structure, _views
from ferry._core import Kind, PendingCopy
from ferry._structure import Structure
from ferry._upload_streams import upload_stream


class Prefetcher:
    """Stands in for a DataLoader, and uploads the next batch while the GPU computes on this one.

    It has the loader's length and attributes, such as `sampler`, and each loop over it is one
    epoch. The loader runs on the caller's thread, one batch ahead, so seeded runs repeat exactly.
    Its exceptions are raised in their turn. Batches are for the stream that is current in the
    loop, as those of `.to(device, non_blocking=True)` are.

    Args:
        loader: Any iterable of what `to_device` takes.
        device: As for `to_device`.
        dtype: As for `to_device`.
        like: As for `to_device`.
    """

    def __init__(
        self, loader: Iterable[Any], *, device: Any = None, dtype: Any = None, like: Any = None
    ) -> None:
        # Calling iter() to find out would start a DataLoader's workers, and draw a seed.
        if not (isinstance(loader, Iterable) or hasattr(type(loader), "__getitem__")):
            raise TypeError(
                f"ferry.Prefetcher: a {type(loader).__name__} is not iterable; pass a DataLoader, "
                "or another source of batches"
            )
        self._loader = loader
        self._maker = _frameworks.for_like(like, _frameworks.FERRY)
        self._device = _views.begin_call([], None, _places.gpu_of(device), self._maker).device
        self._dtype = None if dtype is None else _dtypes.name_of(dtype)
        self._stream = _places.handle_of(upload_stream(self._maker, self._device).stream)
        self._warned_of: set[type] = set()

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        # `copy` and `pickle` ask for special names before the object has a loader.
        if name == "_loader" or name.startswith("__"):
            raise AttributeError(f"'Prefetcher' object has no attribute {name!r}")
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        # A DataLoader draws its seeds in iter(), which must happen when it would without ferry.
        return self._epoch(iter(self._loader))

    def _epoch(self, batches: Iterator[Any]) -> Iterator[Any]:
        # Batches are popped, so that no name here keeps one that the loop has finished with.
        uploaded: list[Any] = []
        copies: list[PendingCopy] = []
        while True:
            # This comes before the next draw, since a loader may reuse its buffer.
            while copies:
                copies.pop().wait()
            try:
                uploaded.append(self._start_upload(next(batches), copies))
            except Exception as ending:
                if uploaded:
                    yield uploaded.pop()
                if isinstance(ending, StopIteration):
                    return
                raise
            if len(uploaded) > 1:
                yield uploaded.pop(0)

    def _start_upload(self, batch: Any, copies: list[PendingCopy]) -> Any:
        """The copy follows the steps queued so far, and so runs beside the one that comes next."""
        source = Structure(batch, "batch", expect_array=False)
        if self._dtype is None and not source.movables and not source.unopened:
            small = self._maker.upload_small(source.arrays, self._device)
            if small is not None:
                return source.rebuild(small, ())
        result = _copy_new.copy_to_new(
            source,
            Kind.device,
            self._maker,
            device=self._device,
            stream=self._stream,
            dtype=self._dtype,
            keep=lambda copy, _: copies.append(copy),
        )
        if new := {
            kind: why for kind, why in source.unopened.items() if kind not in self._warned_of
        }:
            self._warned_of.update(new)
            _structure.warn_unopened(new)
        return result
