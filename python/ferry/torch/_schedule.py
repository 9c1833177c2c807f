"""Decides which weights are on the GPU, and when. It knows only their numbers and sizes.

A *group* is the weights that come and go together. *Resident* groups never leave the GPU. The
others pass through the *window*, which is the rest of the budget.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Final, NamedTuple

# One module computes, the next one's upload runs, and the third's is queued so that the link does
# not wait for the host.
_MODULES_IN_WINDOW: Final = 3


def choose_resident(
    sizes: Sequence[int], needs: Iterable[Collection[int]], budget: int
) -> set[int]:
    """The groups that stay on the GPU.

    Args:
        sizes: The bytes in each group, in the order in which they are likely to run.
        needs: For each module, the groups that it needs at once.
        budget: The bytes for these groups and the window together.
    """
    total = sum(sizes)
    if total <= budget:
        return set(range(len(sizes)))
    needed = sorted(sum(sizes[group] for group in need) for need in set(map(frozenset, needs)))
    room = max(0, budget - sum(needed[-_MODULES_IN_WINDOW:]))
    # They are spread evenly, so that the link has work to do while resident modules compute.
    resident = set()
    passed = taken = 0
    for group, size in enumerate(sizes):
        passed += size
        if (taken + size) * total <= room * passed:
            resident.add(group)
            taken += size
    for group, size in enumerate(sizes):
        if group not in resident and taken + size <= room:
            resident.add(group)
            taken += size
    return resident


class Step(NamedTuple):
    """The groups to take off the GPU, and then those to upload, in order."""

    evict: list[int]
    upload: list[int]


class Schedule:
    """Learns the order in which groups are used, and fills the window with those that come next.

    A group is expected to be followed by what followed it last time. That covers the step from the
    end of one forward pass to the start of the next, and adapts when the order changes.
    """

    def __init__(self, sizes: Mapping[int, int], window: int) -> None:
        """The order of `sizes` is the first guess."""
        self._sizes = sizes
        self._window = window
        order = list(sizes)
        self._after_one = dict(zip(order, order[1:] + order[:1], strict=True))
        # A group that is used at several points of a pass is told apart by the one before it.
        self._after_two: dict[tuple[int | None, int], int] = {}
        self._before_last: int | None = None
        self._last: int | None = None

    def step(self, needed: Sequence[int], loaded: Collection[int]) -> Step:
        """Notes that `needed` are used now. `loaded` are in the window, the oldest first.

        The window overflows only if `needed` alone are too large for it.
        """
        for group in needed:
            self._learn(group)
        wanted = dict.fromkeys(needed)
        room = self._window - self._bytes_in(wanted)
        for group in self._expected():
            if group not in wanted:
                room -= self._sizes[group]
                if room < 0:
                    break
                wanted[group] = None
        upload = [group for group in wanted if group not in loaded]
        excess = self._bytes_in(loaded) + self._bytes_in(upload) - self._window
        evict = []
        for group in loaded:
            if excess > 0 and group not in wanted:
                evict.append(group)
                excess -= self._sizes[group]
        return Step(evict, upload)

    def _bytes_in(self, groups: Iterable[int]) -> int:
        return sum(self._sizes[group] for group in groups)

    def _learn(self, group: int) -> None:
        if group == self._last:
            return
        if self._last is not None:
            self._after_one[self._last] = self._after_two[self._before_last, self._last] = group
        self._before_last, self._last = self._last, group

    def _expected(self) -> Iterator[int]:
        """The groups to come, until the order repeats."""
        before, last = self._before_last, self._last
        seen = set()
        while last is not None and (before, last) not in seen:
            seen.add((before, last))
            before, last = last, self._after_two.get((before, last), self._after_one[last])
            yield last
