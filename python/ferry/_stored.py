"""An array that is still in its file."""

from typing import NoReturn

from ferry._layout import Layout


class StoredArray(Layout):
    """An array in a file, from `open`: a source for `copy`, `to_device`, `to_host` and `save`.

    Slicing reads nothing, and a copy reads only the slice. It keeps its file open.
    """

    __slots__ = ()

    def __repr__(self) -> str:
        return f"ferry.StoredArray(shape={self.shape}, dtype={self._view.dtype})"

    def __enter__(self) -> "StoredArray":
        return self

    def __exit__(self, *details: object) -> None:
        """The file closes with the last array that uses it."""

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError("ferry: this array is still in its file; read it with ferry.to_host()")
