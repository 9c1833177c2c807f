import itertools
import random

import pytest
from support import require

schedule = require("ferry.torch._schedule")


class Window:
    """Follows a schedule, and checks every step of it."""

    def __init__(self, sizes, capacity):
        self.sizes, self.capacity = dict(enumerate(sizes)), capacity
        self.schedule = schedule.Schedule(self.sizes, capacity)
        self.loaded = []

    def run(self, order):
        """The groups that were not there in time, and all that were uploaded."""
        late, uploaded = [], []
        for group in order:
            late += [] if group in self.loaded else [group]
            evict, upload = self.schedule.step([group], self.loaded)
            assert set(evict) <= set(self.loaded)
            assert not set(upload) & set(self.loaded)
            self.loaded = [each for each in self.loaded if each not in evict] + upload
            assert group in self.loaded
            assert sum(self.sizes[each] for each in self.loaded) <= self.capacity
            uploaded += upload
        return late, uploaded


def test_the_next_pass_is_uploaded_before_this_one_ends():
    window = Window([10] * 8, 30)
    assert window.run(range(8)) == ([0], [*range(8), 0, 1])
    assert window.run(range(8)) == ([], [*range(2, 8), 0, 1])


@pytest.mark.parametrize(
    "order", [[7, 6, 5, 4, 3, 2, 1, 0], [0, 2, 4, 6], [0, 1, 0, 2, 0, 3, 0, 4], [0, 5, 3, 1, 6, 0]]
)
def test_any_fixed_order_is_learned(order):
    window = Window([10] * 8, 30)
    window.run(order * 2)
    late, uploaded = window.run(order)
    assert late == []
    assert set(uploaded) <= set(order)
    assert len(uploaded) <= len(set(order))


def test_a_changed_order_is_learned_again():
    window = Window([10] * 8, 30)
    window.run([0, 1, 2, 3, 7] * 3)
    assert window.run([0, 4, 5, 6, 7])[0] == [4]
    assert window.run([0, 4, 5, 6, 7] * 2)[0] == []


def test_a_loop_that_fits_is_uploaded_once():
    window = Window([10] * 8, 30)
    window.run([1, 5] * 3)
    assert window.run([1, 5] * 9) == ([], [])


def test_groups_that_are_needed_together_may_overflow_the_window():
    plan = schedule.Schedule(dict.fromkeys(range(4), 10), 20)
    assert plan.step([0, 1, 2], [3, 1]) == ([3], [0, 2])
    assert plan.step([3], [1, 0, 2]) == ([1, 2], [3])


def test_random_models_stay_within_the_budget():
    numbers = random.Random(0)
    for _ in range(200):
        sizes = [numbers.randint(1, 50) for _ in range(numbers.randint(1, 20))]
        budget = numbers.randint(max(sizes), sum(sizes) + 5)
        resident = schedule.choose_resident(sizes, [[n] for n in range(len(sizes))], budget)
        streamed = [size for n, size in enumerate(sizes) if n not in resident]
        assert bool(streamed) == (sum(sizes) > budget)
        window = Window(streamed, budget - sum(sizes) + sum(streamed))
        window.run(numbers.choices(range(len(streamed)), k=50) if streamed else [])


def test_resident_groups_fill_the_budget_and_are_spread_evenly():
    needs = [[n] for n in range(24)]
    assert schedule.choose_resident([10] * 24, needs, 30) == set()
    resident = sorted(schedule.choose_resident([10] * 24, needs, 110))
    assert len(resident) == 8
    assert {b - a for a, b in itertools.pairwise(resident)} == {3}
