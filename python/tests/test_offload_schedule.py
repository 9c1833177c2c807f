import dataclasses
import itertools
import random

import pytest
from support import require

schedule = require("ferry.torch._schedule")


@dataclasses.dataclass(frozen=True)
class Group:
    number: int
    nbytes: int


class Gpu:
    """Has exactly what the schedule wants, and checks every step of it."""

    def __init__(self, sizes, room):
        self.groups, self.room = [Group(*each) for each in enumerate(sizes)], room
        self.order = schedule.Order(self.groups)
        self.loaded = []

    def run(self, numbers):
        """The groups that were not there in time, and all that were uploaded."""
        late, uploaded = [], []
        for group in (self.groups[number] for number in numbers):
            late += [] if group in self.loaded else [group.number]
            self.order.note(group)
            uses = schedule.ahead([group], ([each] for each in self.order.expected()), self.room)
            wanted = [group, *itertools.chain(*uses)]
            assert len(set(wanted)) == len(wanted)
            assert sum(each.nbytes for each in wanted) <= self.room
            uploaded += [each.number for each in wanted if each not in self.loaded]
            self.loaded = wanted
        return late, uploaded


def test_the_next_pass_is_uploaded_before_this_one_ends():
    gpu = Gpu([10] * 8, 30)
    assert gpu.run(range(8)) == ([0], [*range(8), 0, 1])
    assert gpu.run(range(8)) == ([], [*range(2, 8), 0, 1])


@pytest.mark.parametrize(
    "order", [[7, 6, 5, 4, 3, 2, 1, 0], [0, 2, 4, 6], [0, 1, 0, 2, 0, 3, 0, 4], [0, 5, 3, 1, 6, 0]]
)
def test_any_fixed_order_is_learned(order):
    gpu = Gpu([10] * 8, 30)
    gpu.run(order * 2)
    late, uploaded = gpu.run(order)
    assert late == []
    assert set(uploaded) <= set(order)
    assert len(uploaded) <= len(set(order))


def test_a_changed_order_is_learned_again():
    gpu = Gpu([10] * 8, 30)
    gpu.run([0, 1, 2, 3, 7] * 3)
    assert gpu.run([0, 4, 5, 6, 7])[0] == [4]
    assert gpu.run([0, 4, 5, 6, 7] * 2)[0] == []


def test_a_loop_that_fits_is_uploaded_once():
    gpu = Gpu([10] * 8, 30)
    gpu.run([1, 5] * 3)
    assert gpu.run([1, 5] * 9) == ([], [])


def test_nothing_is_fetched_ahead_of_a_use_that_overflows_the_room():
    groups = [Group(number, 10) for number in range(4)]
    assert schedule.ahead(groups[:3], [groups[3:]], 20) == []
    assert schedule.ahead(groups[:1], [groups[:2], groups[2:]], 30) == [groups[1:2]]


def plan_for(sizes, budget, smaller=None, tables=()):
    numbers = range(len(sizes))
    are_tables = [n in tables for n in numbers]
    return schedule.plan(sizes, smaller or sizes, [[n] for n in numbers], are_tables, budget)


def test_random_models_stay_within_the_budget():
    numbers = random.Random(0)
    for _ in range(200):
        sizes = [numbers.randint(1, 50) for _ in range(numbers.randint(1, 20))]
        budget = numbers.randint(max(sizes), sum(sizes) + 5)
        fits = sum(sizes) <= budget
        smaller = [numbers.randint((size + 1) // 2, size) for size in sizes]
        plan = plan_for(sizes, budget, smaller)
        streamed = [size for n, size in enumerate(sizes) if n not in plan.resident]
        budget -= plan.scratch + sum(smaller[n] for n in plan.compressed)
        assert bool(streamed) != fits
        gpu = Gpu(streamed, budget - sum(sizes) + sum(streamed))
        gpu.run(numbers.choices(range(len(streamed)), k=50) if streamed else [])


def test_resident_groups_fill_the_budget_and_are_spread_evenly():
    assert plan_for([10] * 24, 30) == (set(), set(), 0, 30)
    plan = plan_for([10] * 24, 130)
    assert (len(plan.resident), plan.compressed, plan.scratch) == (8, set(), 20)
    assert {b - a for a, b in itertools.pairwise(sorted(plan.resident))} == {3}


@pytest.mark.parametrize(
    ("budget", "resident", "compressed"), [(134, 0, 12), (218, 0, 24), (236, 6, 18), (240, 24, 0)]
)
def test_groups_stay_compressed_only_where_that_saves_an_upload(budget, resident, compressed):
    plan = plan_for([10] * 24, budget, [7] * 24)
    assert (len(plan.resident), len(plan.compressed)) == (resident, compressed)


def test_a_large_head_stays_unless_that_leaves_too_little_room():
    sizes = [10] * 24 + [25]
    assert plan_for(sizes, 105) == ({24}, set(), 50, 30)
    assert 24 not in plan_for(sizes, 60).resident


def test_tables_get_what_the_other_groups_leave():
    sizes, tables = [1, 30] * 8, range(1, 16, 2)
    assert plan_for(sizes, 110, tables=tables).resident == set(range(0, 16, 2))
    assert len(plan_for(sizes, 220, tables=tables).resident & set(tables)) == 2
