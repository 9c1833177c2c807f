import collections
import contextlib
import math

import pytest
from models import Network, nn, peak_gpu_bytes, seeded, tokens, torch
from support import assert_same_state, baseline_stats, run_python

import ferry.torch
from ferry.torch import _activations, _devices

ACTIVATION_BYTES = 2 * 9 * 64 * 4


@pytest.fixture
def copies(device, monkeypatch):
    """Scales the limits to these tests' tensors, and logs each copy's direction and bytes."""
    monkeypatch.setattr(_activations, "_SMALLEST_BYTES", 1024)
    monkeypatch.setattr(_activations, "_IN_FLIGHT_BYTES", 4 * ACTIVATION_BYTES)
    log = []
    start_copy = _devices._start_copy

    def logged(pairs, *args, is_upload):
        [(view, _)] = pairs
        log.append(("up" if is_upload else "down", math.prod(view.shape) * view.itemsize))
        return start_copy(pairs, *args, is_upload=is_upload)

    monkeypatch.setattr(_devices, "_start_copy", logged)
    return log


def both_ways(gradients):
    """Checks that `gradients(context)` are the same with and without ferry."""
    assert_same_state(gradients(ferry.torch.offload_activations), gradients(contextlib.nullcontext))


@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_are_identical_and_nothing_is_fetched_twice(device, copies, autocast):
    def gradients(context):
        model = seeded(Network).to(device)
        with context(), torch.autocast(device.type, torch.bfloat16, autocast):
            loss = model(tokens(device)).square().mean()
        loss.backward()
        return [each.grad for each in model.parameters()]

    both_ways(gradients)
    down, up = ([size for way, size in copies if way == each] for each in ("down", "up"))
    assert len(up) > 16
    assert collections.Counter(up) <= collections.Counter(down)


def test_memory_leaves_in_the_forward_pass_and_returns_ahead_of_its_use(device, copies):
    x = torch.rand(ACTIVATION_BYTES // 4, device=device, requires_grad=True)
    memory, fetched = [], []
    with ferry.torch.offload_activations():
        for _ in range(20):
            x = x.tanh()
            memory.append(torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage()))
            x.register_hook(lambda _: fetched.append(len(copies) - 20))
    # Four are on their way, and the last operation still held its input and its output.
    assert all(each.expired() for each in memory[:-6])
    x.sum().backward()
    # When ten steps have been made, the tensors of the next four are on their way.
    still_there = 20 - fetched[-1]
    assert fetched[10] == 10 + 4 - still_there


def test_views_repeated_passes_and_second_derivatives(device, copies):
    def gradients(context):
        layer = seeded(nn.Linear, 64, 192).to(device)
        x = torch.randn(18, 64, device=device)
        with context():
            for _ in range(6):
                q, k, v = layer(x).chunk(3, dim=1)
                x = (q @ k.T).softmax(1) @ v
            loss = x.square().sum()
            [first] = torch.autograd.grad(loss, layer.weight, create_graph=True)
        [again] = torch.autograd.grad(loss, layer.weight, retain_graph=True)
        return [first, again, *torch.autograd.grad(first.square().sum(), layer.weight)]

    both_ways(gradients)
    assert copies.count(("down", 18 * 192 * 4)) >= 6


class SquareThroughBuffer(torch.autograd.Function):
    """Keeps its input in a row of a shared buffer, which it writes as a custom kernel would."""

    @staticmethod
    def forward(context, x, buffer, row):
        buffer[row].data.copy_(x)
        context.save_for_backward(buffer[row])
        return x * x

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient * context.saved_tensors[0], None, None


def through_buffer(x):
    buffer = x.new_zeros(2, *x.shape)
    return SquareThroughBuffer.apply(SquareThroughBuffer.apply(x, buffer, 0), buffer, 1)


def gated_in_place(x):
    a, b = x.unsafe_chunk(2, 1)
    return a.sigmoid_() * b.tanh_()


@pytest.mark.parametrize("layer", [nn.RReLU(), through_buffer, gated_in_place])
def test_writes_that_change_no_version_reach_the_backward_pass(device, copies, layer):
    def gradients(context):
        torch.manual_seed(0)
        x = torch.randn(18, 64, device=device, requires_grad=True)
        with context():
            y = layer(x * 1)
            for _ in range(12):
                y = y.sin()
        return torch.autograd.grad(y.sum(), x)

    both_ways(gradients)


def test_a_write_through_data_reaches_the_next_pass(device, copies):
    def gradients(context):
        layer, x = seeded(nn.Linear, 64, 64).to(device), torch.randn(18, 64, device=device)
        with context():
            losses = []
            for _ in range(3):
                losses.append(layer(x).sin().sin().sin().sum())
                x.data += 1
        return [torch.autograd.grad(loss, layer.weight) for loss in losses]

    both_ways(gradients)


class DoublesWhatItSaved(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x + 1

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0].data.mul_(2)


def test_a_write_in_the_backward_pass_sticks(device, copies):
    def gradients(context):
        x = y = torch.linspace(0, 1, 18 * 64, device=device, requires_grad=True)
        with context():
            for _ in range(20):
                y = DoublesWhatItSaved.apply(y.sin())
        return [torch.autograd.grad(y.sum(), x, retain_graph=True) for _ in range(2)]

    both_ways(gradients)
    assert len(copies) > 100


class ThroughDetachedWeight(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(weight.detach())
        return x * weight

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0], None


def test_a_weight_whose_storage_is_freed_between_passes_as_by_fsdp(device, copies):
    x = torch.ones(4096, device=device, requires_grad=True)
    weight = torch.full((4096,), 3.0, device=device)
    with ferry.torch.offload_activations():
        y = ThroughDetachedWeight.apply(x, weight)
        weight.untyped_storage().resize_(0)
        loss = y.relu().relu().relu().sum()
    weight.untyped_storage().resize_(weight.nbytes)
    weight.data.fill_(3)
    assert (torch.autograd.grad(loss, x)[0] == 3).all()


def test_a_block_around_many_steps_asks_for_one_steps_memory(device, copies, monkeypatch):
    bounds = []
    monkeypatch.setattr(ferry._core, "raise_pinned_cache_bound", bounds.append)
    x = torch.rand(ACTIVATION_BYTES // 4, device=device, requires_grad=True)
    with ferry.torch.offload_activations():
        for _ in range(5):
            x.tanh().tanh().tanh().tanh().sum().backward()
    assert max(bounds) == 2 * ACTIVATION_BYTES


def test_views_of_one_tensor_share_a_copy_and_weights_stay(device, copies):
    layer = nn.Linear(64, 64, device=device)
    x = torch.randn(2, 9, 64, device=device, requires_grad=True)
    with ferry.torch.offload_activations():
        x = x + 1
        outputs = [layer(x) for _ in range(3)]
        assert copies == []
        del x
        outputs[0] = outputs[0].exp()
    assert (len(outputs), copies) == (3, [("down", ACTIVATION_BYTES)])


@pytest.mark.parametrize("size", [4, 4096])
def test_a_write_after_saving_is_an_error_as_in_pytorch(device, copies, size):
    x = torch.rand(size, device=device, requires_grad=True)
    with ferry.torch.offload_activations():
        y = x.exp()
        y += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_graph_that_is_dropped_frees_the_host_memory(device, copies):
    model = seeded(Network).to(device)
    before = baseline_stats().pinned_in_use
    with ferry.torch.offload_activations():
        output = model(tokens(device))
    assert ferry.stats().pinned_in_use > before
    del output
    assert ferry.stats().pinned_in_use == before


def test_the_pinned_cache_keeps_a_steps_memory_until_trim(monkeypatch):
    monkeypatch.setenv("FERRY_PINNED_LIMIT", "128M")
    program = """
import ferry, numpy as np

def cached_after_a_step():
    arrays = [ferry.compress(np.ones(8 << 20, "uint8")) for _ in range(8)]
    del arrays
    return ferry.stats().pinned_cached >> 20

usual = cached_after_a_step()
ferry._core.raise_pinned_cache_bound(64 << 20)
raised = cached_after_a_step()
ferry.trim()
print(usual <= 32, raised >= 64, cached_after_a_step() <= 32)
"""
    assert run_python(program).stdout == "True True True\n"


def test_the_gpu_holds_less(cuda_torch):
    model = seeded(Network, 32, 1024).cuda()
    batch = torch.randint(100, (16, 1024), device="cuda")

    def gradients(context):
        with context():
            loss = model(batch).square().mean()
        return torch.autograd.grad(loss, list(model.blocks.parameters()))

    expected, usual = peak_gpu_bytes(lambda: gradients(contextlib.nullcontext))
    for _ in range(2):
        actual, peak = peak_gpu_bytes(lambda: gradients(ferry.torch.offload_activations))
        assert_same_state(actual, expected)
        assert peak < usual / 2
