"""Trains an offloaded model beside a resident one, and requires the same bits."""

import gc
import itertools
import pathlib
import weakref

import pytest
from gradients import assert_same_weights, gradients_of, loss_of, needs_training
from models import Block, Network, nbytes, nn, quantise, seeded, tokens, torch
from support import assert_same_state, interrupted_at, torchrun
from torch.utils.checkpoint import checkpoint

import ferry.torch
from ferry.torch import _absent, _compat

pytestmark = needs_training
BLOCK = nbytes(Block())


class Checkpointed(Network):
    def __init__(self, how=None):
        super().__init__()
        self.how = how
        if how == "inside blocks":
            for block in self.blocks:
                block.__class__ = SelfCheckpointing

    def forward(self, tokens):
        x = self.embed(tokens)
        if self.how == "all at once":
            x = checkpoint(nn.Sequential(*self.blocks), x, use_reentrant=False)
        elif self.how == "reentrant, at once":
            x = checkpoint(nn.Sequential(*self.blocks), x, use_reentrant=True)
        elif self.how in ("each block", "reentrant"):
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=self.how == "reentrant")
        else:
            x = nn.Sequential(*self.blocks)(x)
        return self.head(x)


class SelfCheckpointing(Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def pair(build, device, budget=3 * BLOCK):
    model, resident = seeded(build).train(), seeded(build).to(device).train()
    return model, resident, ferry.torch.offload(model, int(budget), device=device)


def is_absent(tensor):
    return _absent.owner_of(tensor) is not None


@pytest.mark.parametrize("blocks", [0.6, 3, 7])
@pytest.mark.parametrize("how", [None, "each block", "reentrant", "all at once", "inside blocks"])
def test_gradients_are_identical_and_leave_the_gpu(device, how, blocks, loaded):
    model, resident, _ = pair(lambda: Checkpointed(how), device, blocks * BLOCK)
    for seed in range(3):
        losses = [loss_of(each, device, seed) for each in (model, resident)]
        assert_same_state(*losses)
        for loss in losses:
            loss.backward()
        assert all(is_absent(block.up.weight.grad) for block in model.blocks)
    # The gradient that is being made is extra, and so is the block before one that recomputes.
    assert loaded.peak <= (blocks + 1.5) * BLOCK
    assert_same_state(gradients_of(model), gradients_of(resident))


@pytest.mark.parametrize("how", ["each block", "reentrant", "all at once", "reentrant, at once"])
def test_recomputed_blocks_leave_without_a_wait_for_the_device(device, how, loaded):
    model, _, _ = pair(lambda: Checkpointed(how), device, 4 * BLOCK)
    for seed in range(3):
        model.zero_grad()
        loaded.reset()
        loss_of(model, device, seed).backward()
    # A checkpoint itself holds views of its first layer's weights.
    assert loaded.device_waits <= (how == "all at once")


@pytest.mark.parametrize("how", [None, "each block"])
def test_a_step_uploads_frozen_weights_twice_at_most_and_in_time(device, how, loaded):
    def build():
        model = Checkpointed(how).requires_grad_(False)
        for block in model.blocks:
            block.norm.requires_grad_()
        return model

    model, resident, _ = pair(build, device, 3.2 * BLOCK)
    assert not any(is_absent(each) for each in model.parameters() if each.requires_grad)
    for seed in range(3):
        loaded.reset()
        for each in model, resident:
            loss_of(each, device, seed).backward()
    assert loaded.uploaded <= 2 * nbytes(resident)
    assert (loaded.late, loaded.downloaded) == (0, 0)
    assert_same_state(gradients_of(model), gradients_of(resident))


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_graph_does_not_keep_the_copies_that_autocast_makes(device, is_frozen, monkeypatch):
    def build():
        model = Network()
        model.blocks.requires_grad_(not is_frozen)
        return model

    model, resident, _ = pair(build, device)
    copies, linear = [], nn.functional.linear

    class Watching(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if function is torch.ops.aten._to_copy.default and result.shape == (128, 64):
                copies.append(weakref.ref(result.untyped_storage()))
            return result

    def watched(*args):
        with Watching():
            return linear(*args)

    with torch.autocast(device.type, torch.bfloat16):
        expected = loss_of(resident, device)
        monkeypatch.setattr(nn.functional, "linear", watched)
        loss = loss_of(model, device)
    assert len(copies) == 8
    assert not any(each() is not None for each in copies[:5])
    # The gradients are those of the weights as they were converted.
    for each in model, resident:
        each.blocks[2].up.weight.data.neg_()
    for each in loss, expected:
        each.backward()
    assert_same_state(gradients_of(model), gradients_of(resident))


def test_autocast_still_caches_the_weights_of_other_models(device):
    def student_gradients(teacher):
        student = seeded(Network, 2).to(device)
        with torch.autocast(device.type, torch.bfloat16):
            first = loss_of(student, device)
            with torch.no_grad():
                teacher(tokens(device))
            loss = first + loss_of(student, device, 1)
        loss.backward()
        return gradients_of(student)

    assert_same_state(*map(student_gradients, pair(Network, device)[:2]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("norm", [2, float("inf")])
def test_clipping(device, dtype, norm, loaded):
    model, resident, _ = pair(lambda: Network().to(dtype), device, 3 * BLOCK * dtype.itemsize / 4)
    for each in model, resident:
        loss_of(each, device).backward()
    loaded.reset()
    totals = [nn.utils.clip_grad_norm_(each.parameters(), 0.1, norm) for each in (model, resident)]
    assert totals[0] > 0.1
    assert_same_state(*totals)
    if norm == 2 and dtype is not torch.float64:
        assert loaded.uploaded == 0
    for each in model, resident:
        nn.utils.clip_grad_norm_(each.parameters(), 0.05, norm)
        loss_of(each, device, 1).backward()
        nn.utils.clip_grad_norm_(each.parameters(), 0.1, norm)
    assert_same_state(gradients_of(model), gradients_of(resident))


@pytest.mark.parametrize("how", ["remove", "sleep", "save", "scale"])
def test_a_clipped_gradient_is_right_however_it_is_reached(device, how, tmp_path):
    model, resident, handle = pair(Network, device)
    for each in model, resident:
        loss_of(each, device).backward()
        nn.utils.clip_grad_norm_(each.parameters(), 0.1)
    if how == "remove":
        handle.remove()
        assert {each.grad.device.type for each in model.parameters()} == {"cpu"}
    elif how == "sleep":
        ferry.torch.sleep(model)
        assert not any(each.is_loaded() for each in handle._placement.streamer.entries)
        ferry.torch.wake(model)
    elif how == "save":
        ferry.save(tmp_path / "g", [each.grad for each in model.parameters()])
        saved = ferry.load(tmp_path / "g", like=torch, device="cpu")
        assert_same_state(saved, [each.grad for each in resident.parameters()])
    else:
        for each in model, resident:
            each.blocks[3].up.weight.grad[0] = 5
            each.zero_grad(set_to_none=False)
            loss_of(each, device).backward()
            each.blocks[3].up.weight.grad.data *= 3
            nn.utils.clip_grad_norm_(each.parameters(), 0.1)
    assert_same_state(gradients_of(model), gradients_of(resident))


def test_zero_grad_frees_the_gradients_at_once(device):
    model, _, _ = pair(Network, device)
    loss_of(model, device).backward()
    gradients = [weakref.ref(each.grad) for each in model.parameters()]
    gc.disable()
    try:
        model.zero_grad()
        assert [each() for each in gradients] == [None] * len(gradients)
    finally:
        gc.enable()


def test_gradients_follow_a_model_that_is_offloaded_again(device):
    model, resident, handle = pair(Network, device)
    for seed in range(2):
        for each in model, resident:
            loss_of(each, device, seed).backward()
        handle.remove()
        handle = ferry.torch.offload(model, 3 * BLOCK, device=device)
        assert all(is_absent(block.up.weight.grad) for block in model.blocks)
    assert_same_state(gradients_of(model), gradients_of(resident))


def test_a_trained_model_is_freed(device):
    model, _, handle = pair(Network, device)
    loss_of(model, device).backward()
    references = weakref.ref(model.blocks[0]), weakref.ref(handle._placement.streamer)
    del model, handle
    for _ in range(2):
        gc.collect()
    assert [each() for each in references] == [None, None]


def test_a_plain_optimizer_and_a_loss_scaler(device):
    model, resident, _ = pair(Network, device)
    for each in model, resident:
        optimizer = torch.optim.SGD(each.parameters(), 1e-3, momentum=0.9, foreach=True)
        scaler = torch.amp.GradScaler(device.type)
        for seed in range(2):
            scaler.scale(loss_of(each, device, seed)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert_same_weights(model, resident)


def test_second_derivatives_and_graphs_that_are_used_twice(device):
    def results(model):
        loss = loss_of(model, device)
        first = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        sum(each.square().sum() for each in first).backward(retain_graph=True)
        loss.backward(inputs=[model.blocks[2].up.weight])
        return [each.detach() for each in first], gradients_of(model)

    assert_same_state(*map(results, pair(Network, device)[:2]))


def test_a_backward_pass_inside_a_block(device):
    class Forces(Block):
        def forward(self, x):
            return x + torch.autograd.grad(super().forward(x).sum(), x, create_graph=True)[0] / 9

    def build():
        model = Network()
        model.blocks[3] = Forces()
        return model

    model, resident, _ = pair(build, device)
    for each in model, resident:
        loss_of(each, device).backward()
    assert_same_state(gradients_of(model), gradients_of(resident))


def test_quantised_weights_and_offloaded_activations(device, monkeypatch):
    monkeypatch.setattr("ferry.torch._activations._SMALLEST_BYTES", 1024)
    model, resident, _ = pair(lambda: quantise(Network().to(device)), device)
    with ferry.torch.offload_activations():
        loss = loss_of(model, device)
    assert all(is_absent(block.up.weight) for block in model.blocks)
    loss.backward()
    loss_of(resident, device).backward()
    assert_same_state(gradients_of(model), gradients_of(resident))


def test_what_happens_between_the_passes(device):
    model, resident, _ = pair(Network, device)
    loss = loss_of(model, device)
    with torch.no_grad():
        model.blocks[4].up.weight.add_(1)
        resident.blocks[4].up.weight.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    model.zero_grad()
    loss = loss_of(model, device)
    ferry.torch.sleep(model)
    with pytest.raises(RuntimeError, match="wake"):
        loss.backward(retain_graph=True)
    ferry.torch.wake(model)
    with torch.no_grad():
        model(tokens(device, 5))
    loss.backward()
    loss_of(resident, device).backward()
    assert_same_state(gradients_of(model), gradients_of(resident))


def test_too_little_host_memory_for_the_gradients(device, monkeypatch):
    model, _, _ = pair(Network, device)
    monkeypatch.setattr("ferry.torch._host_memory.available_bytes", lambda: 1024)
    with pytest.raises(MemoryError, match=r"backward pass.*1 KiB"):
        loss_of(model, device).backward()


def test_two_ranks_under_distributed_data_parallel():
    assert torchrun(2, pathlib.Path(__file__).with_name("ddp_job.py")).count("all agree") == 2


def test_ctrl_c_anywhere_in_a_pass_leaves_no_hooks_behind(device):
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3)))
    ferry.torch.offload(model, nbytes(model[0]), device=device)
    for line in itertools.count():
        result = None
        with interrupted_at(line):
            result = model[0](model[1].bias * 2)
        assert _compat.saving_hooks() is None
        assert torch.is_autocast_cache_enabled()
        if result is not None:
            break
    assert line > 100
