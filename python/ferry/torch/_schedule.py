"""Decides what is on the GPU, and when. It knows only sizes and the order of uses.

A *group* is the weights that come and go together. *Resident* groups never leave the GPU. The
others are *streamed* through the rest of the budget, from a compressed copy on the host or the GPU.
"""

import itertools
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import Final, NamedTuple, Protocol, TypeVar

# The engine's scratch memory for one compressed upload. Two uploads run at a time.
_SCRATCH_BYTES: Final = 128 << 20
# Thousands of tiny weights may fit, and looking at them all for each use would take too long.
_FURTHEST_USE: Final = 64


class _Sized(Protocol):
    nbytes: int


_Item = TypeVar("_Item", bound=_Sized)


class Plan(NamedTuple):
    """How a budget is spent.

    Attributes:
        resident: The groups that stay on the GPU as they are.
        compressed: Those that stay on the GPU compressed.
        scratch: The bytes that are left to the engine, for decoding.
        working: The bytes that streaming needs. What is left after that can cache rows.
    """

    resident: set[int]
    compressed: set[int]
    scratch: int = 0
    working: int = 0


def _needed(sizes: Sequence[int], needs: Iterable[Collection[int]]) -> list[int]:
    """The bytes that each module needs at once, the largest first, and at least three numbers."""
    distinct = set(map(frozenset, needs))
    return [*sorted((sum(sizes[n] for n in need) for need in distinct), reverse=True), 0, 0, 0]


def _streaming_room(needed: list[int]) -> int:
    # One module computes, the next one's upload runs, and the third's is queued so that the link
    # does not wait for the host. An outsized one, such as a language model's head, counts as two.
    return max(needed[0] + needed[1], 3 * needed[2])


def _outsized(
    sizes: Sequence[int], needs: Sequence[Collection[int]], needed: list[int]
) -> set[int]:
    """The groups of a module that is far larger than the third largest, such as a model's head.

    Streaming it would save no memory. PyTorch's allocator would keep a block of its size for it
    alone, or more than one if it had cut the first up for other weights.
    """
    large = (need for need in needs if sum(sizes[n] for n in need) > 1.5 * needed[2] > 0)
    return {group for need in large for group in need}


def _spread(sizes: dict[int, int], space: int) -> set[int]:
    """Groups that fill the space. They lie evenly, so that the link has work while they compute."""
    total, chosen = sum(sizes.values()), set()
    passed = taken = 0
    for group, size in sizes.items():
        passed += size
        if (taken + size) * total <= space * passed:
            chosen.add(group)
            taken += size
    for group, size in sizes.items():
        if group not in chosen and taken + size <= space:
            chosen.add(group)
            taken += size
    return chosen


def plan(
    sizes: Sequence[int],
    compressed_sizes: Sequence[int],
    needs: Sequence[Collection[int]],
    are_tables: Sequence[bool],
    budget: int,
) -> Plan:
    """Chooses what stays on the GPU, so that the fewest bytes cross the link.

    Args:
        sizes: The bytes in each group, in the order in which they are likely to run.
        compressed_sizes: The same once compressed, or the full size where that is not worth it.
        needs: For each module, the groups that it needs at once.
        are_tables: For each module, whether it usually reads only a few rows of its weights. Those
            gain least from staying, but need room, since a long prompt reads all their rows.
        budget: The bytes for everything.
    """
    if sum(sizes) <= max(budget, 0):
        return Plan(set(range(len(sizes))), set())
    dense_needs = [need for need, is_table in zip(needs, are_tables, strict=True) if not is_table]
    table_needs = [need for need, is_table in zip(needs, are_tables, strict=True) if is_table]
    dense = sorted({group for need in dense_needs for group in need})
    needed, table_needed = _needed(sizes, dense_needs), _needed(sizes, table_needs)
    scratch = 2 * min(_SCRATCH_BYTES, max(needed[0], table_needed[0]))
    spare = budget - scratch - sum(sizes[group] for group in dense)
    if table_needs and spare >= table_needed[0]:
        tables = {group: size for group, size in enumerate(sizes) if group not in dense}
        staying = _spread(tables, max(0, spare - _streaming_room(table_needed)))
        return Plan({*dense, *staying}, set(), scratch, table_needed[0] // 2)
    outsized = _outsized(sizes, dense_needs, needed)
    others = _needed(sizes, [set(need) - outsized for need in dense_needs])
    room = max(_streaming_room(others), table_needed[0])
    if (left := budget - sum(sizes[group] for group in outsized)) >= room + scratch:
        budget, dense = left, [group for group in dense if group not in outsized]
    else:
        outsized, room = set(), max(_streaming_room(needed), table_needed[0])
    # In a small budget, the room comes first.
    scratch = min(scratch, max(0, budget - room))
    space = max(0, budget - room - scratch)
    staying = _spread({group: compressed_sizes[group] for group in dense}, space)
    space -= sum(compressed_sizes[group] for group in staying)
    resident = set()
    for group in sorted(staying):
        if (growth := sizes[group] - compressed_sizes[group]) <= space:
            resident.add(group)
            space -= growth
    return Plan(resident | outsized, staying - resident, scratch, room)


def ahead(
    needed: Iterable[_Item], expected: Iterable[Iterable[_Item]], room: int
) -> list[list[_Item]]:
    """What to have on the GPU besides `needed`: the next uses, while all of it fits in `room`.

    Each item is in the list of the first use that has it.
    """
    wanted = set(needed)
    room -= sum(item.nbytes for item in wanted)
    uses = []
    for use in itertools.islice(expected, _FURTHEST_USE):
        added = []
        for item in use:
            if item not in wanted:
                wanted.add(item)
                added.append(item)
                room -= item.nbytes
        if room < 0:
            break
        uses.append(added)
    return uses


class Order:
    """Learns the order of uses. Each is expected to be followed by what followed it last time.

    That covers the step from the end of one forward pass to the start of the next, and adapts when
    the order changes.
    """

    def __init__(self, first_guess: Sequence[Hashable]) -> None:
        self._after_one = dict(itertools.pairwise([*first_guess, *first_guess[:1]]))
        # A use that comes at several points of a pass is told apart by the one before it.
        self._after_two: dict[tuple[Hashable, Hashable], Hashable] = {}
        self._latest: tuple[Hashable, Hashable] = None, None

    def note(self, use: Hashable) -> None:
        last = self._latest[1]
        if use != last:
            if last is not None:
                self._after_one[last] = self._after_two[self._latest] = use
            self._latest = last, use

    def expected(self) -> Iterator[Hashable]:
        """The uses to come, until the order repeats or is unknown."""
        pair, seen = self._latest, set()
        while pair not in seen:
            seen.add(pair)
            if (use := self._after_two.get(pair, self._after_one.get(pair[1]))) is None:
                return
            pair = pair[1], use
            yield use
