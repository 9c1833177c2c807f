"""Runs seeded random programs on a plain model and on one that ferry manages.

Each step must have the same result on both, or raise an error of ferry's and change nothing.
"""

import contextlib
import os
import random
import sys

import pytest
from gradients import needs_training
from models import Network, nbytes, nn, seeded, tokens, torch
from support import assert_same_state, interrupted_at

import ferry.torch

SEEDS = range(int(os.environ.get("FERRY_PROGRAMS", "16")))


class Statistics(nn.Module):
    """Writes its buffers during `forward`, in ways that change no version."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(9))
        self.register_buffer("variance", torch.ones(9))
        self.gain = nn.Parameter(torch.ones(16))

    def forward(self, x):
        if not torch.is_grad_enabled():
            self.gain.data.mul_(1.01)
        return nn.functional.batch_norm(x, self.mean, self.variance, training=True) * self.gain


def build():
    model = Network(4, 16)
    model.blocks.insert(2, Statistics())
    return model


class Program:
    """The model, and what the program holds of it."""

    def __init__(self, device):
        self.device = device
        self.model = seeded(build).to(device)
        self.views, self.states = [], []

    def weight(self, number):
        weights = [*self.model.parameters(), *self.model.buffers()]
        return weights[number % len(weights)]

    def run(self, number):
        return self.model(tokens(self.device, number))

    def read(self, number):
        weight = self.weight(number)
        ways = [
            weight.clone,
            lambda: weight.data + 1,
            lambda: torch.as_tensor(weight, dtype=torch.float64),
            lambda: torch.empty(0, device=self.device).set_(weight).clone(),
            lambda: torch.from_numpy(ferry.to_host(weight).copy()),
            lambda: torch.cat([weight.flatten(), self.weight(number + 5).flatten()]),
        ]
        return ways[number // 100 % len(ways)]()

    def write(self, number):
        weight = self.weight(number)
        values = torch.full(weight.shape, number / 1000, device=self.device)
        ways = [
            lambda: weight.copy_(values),
            lambda: weight.data.copy_(values),
            lambda: weight.detach()[0].fill_(number / 999),
            lambda: torch._foreach_copy_([weight.data], [values]),
            lambda: torch.neg(values, out=weight.data),
            lambda: ferry.copy(values.cpu(), weight),
            lambda: setattr(weight, "data", values),
        ]
        ways[number // 100 % len(ways)]()

    def take_view(self, number):
        weight = self.weight(number)
        self.views.append([weight.data, weight.detach()[1:], weight.data.view(-1)][number % 3])

    def take_state(self, number):
        state = list(self.model.state_dict().values())
        self.states.append(state[number % len(state)])

    def use_held(self, number):
        for held in (self.views + self.states)[number % 3 :: 3]:
            held.add_(0.125)
        return [each.clone() for each in self.views + self.states]

    def drop_held(self, number):
        [self.views, self.states][number % 2].clear()

    def exchange(self, number):
        weight = self.weight(number)
        old = weight.data
        weight.data = old * 2
        doubled = weight.clone()
        weight.data = old
        return doubled

    def tie(self, number):
        first, second = (
            self.model.blocks[each] for each in random.Random(number).sample([0, 1, 3, 4], 2)
        )
        if number % 2:
            first.up.weight = second.up.weight
        else:
            first.down.weight.data = second.down.weight.data

    def replace(self, number):
        self.model.blocks[number % 2].scale = torch.full((16,), number / 500, device=self.device)

    def train(self, number, context=contextlib.nullcontext):
        with torch.enable_grad():
            with context():
                loss = self.run(number).square().mean()
            loss.backward()
        return [each.grad.clone() for each in self.model.parameters()]

    def everything(self, _):
        return [each.clone() for each in (*self.model.parameters(), *self.model.buffers())]


class Training(Program):
    """Its reads, writes and views reach gradients and the optimizer's state too."""

    def __init__(self, device):
        super().__init__(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-4, momentum=0.5)

    def tensors(self):
        weights = list(self.model.parameters())
        gradients = [each.grad for each in weights if each.grad is not None]
        state = [self.optimizer.state.get(each, {}).get("momentum_buffer") for each in weights]
        return weights + gradients + [each for each in state if each is not None]

    def weight(self, number):
        return self.tensors()[number % len(self.tensors())]

    def backward(self, number):
        with torch.enable_grad():
            self.run(number).tanh().mean().backward()

    def clip(self, number):
        return nn.utils.clip_grad_norm_(self.model.parameters(), number / 10**4)

    def step(self, _):
        self.optimizer.step()

    def zero(self, number):
        self.optimizer.zero_grad(set_to_none=number % 2 == 0)

    def everything(self, _):
        return [each.clone() for each in self.tensors()]


STEPS = "run run read read write write take_view take_state use_held drop_held exchange tie replace"


def on_both(managed, plain, step, number):
    """False if ferry refused the step."""
    try:
        result = getattr(managed, step)(number)
    except RuntimeError as error:
        if not str(error).startswith("ferry"):
            raise
        return False
    assert_same_state(result, getattr(plain, step)(number))
    return True


@pytest.mark.parametrize("seed", SEEDS)
@torch.no_grad()
def test_an_offloaded_model(device, seed):
    choose = random.Random(seed)
    managed, plain = Program(device), Program(device)

    def offload():
        budget = int(choose.choice([0.3, 0.5, 0.8]) * nbytes(build()))
        return ferry.torch.offload(managed.model, budget, device=device)

    handle = offload()
    for _ in range(60):
        step, number = (
            choose.choice([*STEPS.split(), "interrupt", "again"]),
            choose.randrange(10**4),
        )
        if step == "again":
            # Once the weights have left the host, a state_dict is a copy, as after `.to()`.
            for each in managed, plain:
                each.states.clear()
            with interrupted_at(choose.randrange(4000)):
                handle.remove()
            handle.remove()
            handle = None
            with interrupted_at(choose.randrange(8000)):
                handle = offload()
            handle = handle or offload()
        elif step == "interrupt":
            # These write nothing, or the same however often they run, so they can be cut short.
            block, x = choose.choice([0, 1, 3, 4]), torch.ones(16, device=device)
            with interrupted_at(choose.randrange(1500)):
                managed.model.blocks[block](x)
                managed.weight(number).fill_(0.25)
                managed.model.state_dict()
            for each in managed, plain:
                each.weight(number).fill_(0.25)
        elif not on_both(managed, plain, step, number):
            # The one refusal: memory cannot be in a state_dict on the host and in use on the GPU.
            assert managed.states
            return
    assert on_both(managed, plain, "everything", 0)
    handle.remove()
    assert on_both(managed, plain, "everything", 0)
    assert on_both(managed, plain, "run", 0)


@needs_training
@pytest.mark.parametrize("seed", SEEDS)
@torch.no_grad()
def test_an_offloaded_model_that_trains(device, seed, monkeypatch, other_thread):
    monkeypatch.setattr("ferry.torch._models.SMALLEST_ATTRIBUTE_BYTES", 256)
    choose = random.Random(seed)
    managed, plain = Training(device), Training(device)
    budget = int(choose.choice([0.3, 0.5, 0.8]) * nbytes(build()))
    handle = ferry.torch.offload(managed.model, budget, device=device)
    ferry.torch.offload_optimizer(managed.optimizer)
    steps = "backward backward clip clip step step zero run read write take_view use_held drop_held"
    for _ in range(40):
        step = choose.choice([*steps.split(), "exchange", "sleep", "interrupt"])
        number = choose.randrange(10**4)
        if step == "sleep":
            ferry.torch.sleep(managed.model, managed.optimizer)
            ferry.torch.wake(managed.model, managed.optimizer)
        elif step == "interrupt":
            with interrupted_at(choose.randrange(1000)):
                managed.everything(0)
            assert on_both(managed, plain, "everything", 0)
            with interrupted_at(choose.randrange(15000)):
                managed.backward(number)
            for each in managed, plain:
                each.zero(0)
        else:
            assert on_both(managed, plain, step, number)
    handle.remove()
    assert on_both(managed, plain, "everything", 0)


@pytest.mark.parametrize("seed", SEEDS)
@torch.no_grad()
def test_a_model_that_sleeps_and_trains(device, seed, monkeypatch):
    monkeypatch.setattr("ferry.torch._activations._SMALLEST_BYTES", 64)
    monkeypatch.setattr("ferry.torch._activations._IN_FLIGHT_BYTES", 4096)
    choose = random.Random(seed)
    managed, plain = Program(device), Program(device)
    for _ in range(40):
        step, number = (
            choose.choice([*STEPS.split(), "sleep", "sleep", "train"]),
            choose.randrange(10**4),
        )
        if step == "sleep":
            with interrupted_at(choose.choice([choose.randrange(6000), sys.maxsize])):
                ferry.torch.sleep(managed.model)
            ferry.torch.sleep(managed.model)
            for refused in "run", "read", "take_view", "take_state":
                assert not on_both(managed, plain, refused, number)
            with interrupted_at(choose.randrange(3000)):
                ferry.torch.wake(managed.model)
            ferry.torch.wake(managed.model)
        elif step == "train":
            assert_same_state(
                managed.train(number, ferry.torch.offload_activations), plain.train(number)
            )
        else:
            assert on_both(managed, plain, step, number)
    assert on_both(managed, plain, "everything", 0)
