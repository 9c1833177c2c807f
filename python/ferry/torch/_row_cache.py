"""Keeps the most used rows of tables, such as a layer's experts, on the GPU."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any, Final

import torch

from ferry.torch import _compat, _devices

# The counts are halved after this many calls, so that a new topic can displace an old one's rows.
_CALLS_REMEMBERED: Final = 512


class _Rows:
    """Those of one module. A row is a tensor from each of the module's tables."""

    def __init__(self) -> None:
        self.kept: dict[int, list[torch.Tensor]] = {}
        self.counts: collections.Counter[int] = collections.Counter()
        self.calls = 0
        self.row_bytes = 0
        # The compressed arrays that the rows came from. A write replaces them.
        self.origins: Sequence[Any] = ()

    def count(self, rows: list[int]) -> None:
        self.counts.update(rows)
        self.calls += 1
        if self.calls % _CALLS_REMEMBERED == 0:
            self.counts = collections.Counter({row: n // 2 for row, n in self.counts.items()})

    def makes_room_for(self, row: int, capacity: int) -> bool:
        if len(self.kept) < capacity:
            return True
        rarest = min(self.kept, key=self.counts.__getitem__, default=row)
        if self.counts[rarest] >= self.counts[row]:
            return False
        del self.kept[rarest]
        return True


class RowCache:
    """The rows of all the modules of one model.

    Attributes:
        allowances: The GPU memory for each module's rows. Other modules get none.
        nbytes: What they take now.
    """

    def __init__(self) -> None:
        self.allowances: dict[Hashable, int] = {}
        self._modules: dict[Hashable, _Rows] = collections.defaultdict(_Rows)
        self._stream: Any = None
        self.nbytes = 0

    def clear(self) -> None:
        """Frees the rows, but remembers how much each was used."""
        for each in self._modules.values():
            each.kept, each.origins = {}, ()
        self.nbytes = 0

    def fill(
        self,
        module: Hashable,
        origins: Sequence[Any] | None,
        tables: list[Any],
        rows: list[int],
        targets: list[torch.Tensor],
    ) -> int:
        """Copies rows of each table to its target, and returns the bytes that it uploaded.

        `origins` are objects that change when the tables do, or None if nothing would show that.
        """
        row_bytes = sum(target.nbytes for target in targets) // len(rows)
        if origins is None or module not in self.allowances:
            _devices.copy_rows(tables, rows, targets, None)
            return row_bytes * len(rows)
        # Another stream could read a kept row before the copy that fills it has run.
        if (stream := _devices.current_stream(targets[0].device)) is not self._stream:
            self.clear()
            self._stream = stream
        own = self._modules[module]
        if list(map(id, origins)) != list(map(id, own.origins)):
            own.kept, own.origins, own.row_bytes = {}, origins, row_bytes
        own.count(rows)
        missing = [place for place, row in enumerate(rows) if row not in own.kept]
        if missing:
            _devices.copy_rows(tables, [rows[place] for place in missing], targets, missing)
        found = {place: own.kept[row] for place, row in enumerate(rows) if row in own.kept}
        for table, target in enumerate(targets if found else ()):
            places = target.unbind()
            _compat.copy_each(
                [places[at] for at in found], [each[table] for each in found.values()]
            )
        for place in missing:
            if own.makes_room_for(rows[place], self.allowances[module] // row_bytes):
                own.kept[rows[place]] = [
                    _devices.clone_among_uploads(target[place]) for target in targets
                ]
        self.nbytes = sum(len(each.kept) * each.row_bytes for each in self._modules.values())
        return row_bytes * len(missing)
