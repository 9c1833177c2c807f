"""Steps an offloaded optimizer beside a plain one, and requires the same bits."""

import copy
import gc
import warnings
import weakref

import pytest
from gradients import assert_same_weights, loss_of, needs_training
from models import Block, Network, nbytes, nn, peak_gpu_bytes, seeded, torch
from support import assert_same_state, interrupted_at

import ferry.torch
from ferry.torch import _absent

pytestmark = needs_training
BLOCK = nbytes(Block())
OPTIMIZERS = {
    "AdamW": {},
    "Adam": {"amsgrad": True, "foreach": True},
    "SGD": {"momentum": 0.9, "lr": 1e-3},
    "Adagrad": {},
    "Adafactor": {},
    "RMSprop": {"centered": True},
    "NAdam": {},
}


class Run:
    """A model, its optimizer with two groups, and a scheduler."""

    def __init__(
        self, device, blocks=None, offloads=None, name="AdamW", dtype=None, depth=8, **options
    ):
        self.device, self.model = device, seeded(Network, depth).to(dtype or torch.float32).train()
        if blocks is None:
            self.model.to(device)
        else:
            budget = int(blocks * nbytes(self.model.blocks[0]))
            self.handle = ferry.torch.offload(self.model, budget, device=device)
        weights = list(self.model.parameters())
        groups = [
            {"params": [each for each in weights if each.ndim > 1]},
            {"params": [each for each in weights if each.ndim == 1], "weight_decay": 0},
        ]
        self.optimizer = getattr(torch.optim, name)(groups, **OPTIMIZERS[name] | options)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)
        if offloads is not None:
            ferry.torch.offload_optimizer(self.optimizer, in_backward=offloads == "in backward")

    def train(self, seeds=range(3), passes=1, clips=False):
        for seed in seeds:
            for part in range(passes):
                loss_of(self.model, self.device, 9 * seed + part).backward()
            if clips:
                nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        return self

    def state(self):
        return {
            "model": self.model.state_dict(keep_vars=True),
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler.state_dict(),
        }

    def restore(self, state):
        for name in "model", "optimizer", "scheduler":
            getattr(self, name).load_state_dict(state[name])
        return self

    def assert_same_as(self, other):
        assert_same_weights(self.model, other.model)
        mine, theirs = (
            dict(sorted(e.optimizer.state_dict()["state"].items())) for e in (self, other)
        )
        assert_same_state(mine, theirs)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("blocks", [None, 4])
@pytest.mark.parametrize("when", ["afterwards", "in backward"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_keeps_its_own_arithmetic(device, name, when, blocks):
    run = Run(device, blocks, when, name).train(range(2))
    state = run.optimizer.state[run.model.blocks[0].up.weight].values()
    assert all(_absent.owner_of(each) for each in state if each.numel() > 128)
    run.assert_same_as(Run(device, name=name).train(range(2)))


@pytest.mark.parametrize("fused", [False, True])
def test_accumulation_and_clipping(device, fused):
    options = {"dtype": torch.bfloat16, "fused": fused}
    run = Run(device, 5, "afterwards", **options).train(passes=2, clips=True)
    run.assert_same_as(Run(device, **options).train(passes=2, clips=True))


@pytest.mark.parametrize(("when", "up", "down"), [("afterwards", 6, 4), ("in backward", 4, 3)])
def test_a_step_stays_in_the_budget_and_moves_each_tensor_once(device, when, up, down, loaded):
    run = Run(device, 9, when, depth=16).train(clips=when == "afterwards")
    loaded.reset()
    run.train([4], clips=when == "afterwards")
    weights = nbytes(run.model)
    assert loaded.uploaded <= up * weights
    assert 2.9 * weights <= loaded.downloaded <= down * weights
    assert loaded.late <= weights / 4
    assert loaded.peak <= 7 * BLOCK  # two blocks are set aside for scratch memory


@pytest.mark.parametrize("way", ["save_async", "compressed", "torch.save"])
@pytest.mark.parametrize("when", ["afterwards", "in backward"])
def test_a_run_resumes_from_a_checkpoint(device, when, way, tmp_path, loaded):
    path, first = tmp_path / "state", Run(device, 4, when, dtype=torch.bfloat16).train([0, 1])
    if way == "torch.save":
        torch.save(first.state() | {"model": first.model.state_dict()}, path)
        state = torch.load(path, map_location="cpu")
    else:
        loaded.reset()
        saving = ferry.save_async(path, first.state(), compress=way == "compressed")
        assert loaded.uploaded == 0
        first.train([7])
        saving.wait()
        state = ferry.load(path, like=torch, device="cpu")
    second = Run(device, 4, when, dtype=torch.bfloat16).restore(state)
    assert _absent.owner_of(second.optimizer.state[second.model.head.weight]["exp_avg"])
    second.train([2, 3]).assert_same_as(Run(device, dtype=torch.bfloat16).train(range(4)))


def test_a_background_save_makes_no_copy_of_what_is_offloaded(device, tmp_path, monkeypatch):
    run, sizes = Run(device, 3, "afterwards").train([0]), []
    writer = type(ferry._io._background_save.WRITER)
    memory_for = writer._memory_for
    monkeypatch.setattr(writer, "_memory_for", lambda *a: sizes.append(a[1]) or memory_for(*a))
    ferry.save_async(tmp_path / "state", run.state()).wait()
    assert 0 < sizes[0] < nbytes(run.model) / 4


def test_hooks_closures_late_schedulers_and_new_groups(device):
    def train(offloads):
        model, calls = seeded(Network).to(device), []
        optimizer = torch.optim.AdamW(model.blocks.parameters())
        optimizer.register_step_pre_hook(lambda given, *_: calls.append(len(given.param_groups)))
        if offloads:
            ferry.torch.offload_optimizer(optimizer)
        optimizer.register_step_post_hook(lambda *_: calls.append("after"))

        def closure():
            optimizer.zero_grad()
            (loss := loss_of(model, device)).backward()
            return loss

        with torch.no_grad():
            losses = [optimizer.step(closure)]
        optimizer.add_param_group({"params": [model.embed.weight], "lr": 0.1})
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for _ in range(2):
            losses.append(optimizer.step(closure=closure))
            with warnings.catch_warnings(action="error"):
                scheduler.step()
        return calls, losses, dict(model.state_dict()), copy.deepcopy(optimizer).state_dict()

    assert_same_state(train(True), train(False))


def test_two_optimizers_share_a_budget_and_outlive_the_offload(device, loaded):
    def train(model, handle):
        optimizers = [torch.optim.AdamW(model.blocks[at::2].parameters()) for at in range(2)]
        for optimizer in optimizers if handle else ():
            ferry.torch.offload_optimizer(optimizer)
        for seed in range(3):
            if seed == 2 and handle:
                assert loaded.peak <= 8 * BLOCK
                ferry.torch.sleep(model, *optimizers)
                ferry.torch.wake(model, *optimizers)
                handle.remove()
            loss_of(model, device, seed).backward()
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()

    model, resident = (seeded(Network).to(device) for _ in range(2))
    train(model, ferry.torch.offload(model, 8 * BLOCK, device=device))
    train(resident, None)
    assert_same_weights(model, resident)


@pytest.mark.parametrize("when", ["afterwards", "in backward"])
def test_an_optimizer_that_is_dropped_lets_go(device, when):
    run = Run(device, 4, when).train([0])
    optimizer = weakref.ref(run.optimizer)
    del run.optimizer, run.scheduler
    gc.collect()
    assert optimizer() is None
    before = copy.deepcopy(run.model.state_dict())
    loss_of(run.model, device).backward()
    assert_same_state(run.model.state_dict(), before)
    assert all(each.grad.isfinite().all() for each in run.model.parameters())


@pytest.mark.filterwarnings("ignore:Using backward")
def test_in_backward_refuses_what_needs_the_gradients(device):
    run, plain = Run(device, 4, "in backward"), Run(device)
    loss_of(run.model, device).backward()
    with pytest.raises(RuntimeError, match="cannot be clipped"):
        nn.utils.clip_grad_norm_(run.model.parameters(), 1)
    with pytest.raises(RuntimeError, match="accumulated"):
        loss_of(run.model, device, 1).backward()
    run.optimizer.zero_grad()
    with pytest.raises(RuntimeError, match="accumulated"):
        loss_of(run.model, device, 1).backward()
    with pytest.raises(RuntimeError, match="second derivative"):
        loss_of(run.model, device, 1).backward(create_graph=True)
    run.assert_same_as(plain.train([0]))


@pytest.mark.parametrize("change", ["rate", "skip", "replace"])
def test_in_backward_refuses_changes_that_come_too_late(device, change):
    run = Run(device, 4, "in backward")
    loss_of(run.model, device).backward()
    if change == "rate":
        run.optimizer.param_groups[0]["lr"] /= 2
    else:
        bias = run.model.blocks[1].up.bias
        bias.grad = None if change == "skip" else torch.ones(128, device=device)
    with pytest.raises(RuntimeError, match="too late"):
        run.optimizer.step()
    run.assert_same_as(Run(device).train([0]))


@pytest.mark.parametrize("blocks", [None, 4])
@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("way", ["view", "subclass"])
def test_in_backward_waits_with_a_weight_whose_reads_it_cannot_see(
    device, blocks, is_reentrant, way
):
    def step(run):
        model, weight = run.model, run.model.blocks[-1].down.weight
        if way == "subclass":
            _absent.set_own_class(weight, type("Marked", (nn.Parameter,), {}))
            # The optimizer looks at its weights again in each step.
            run.optimizer.step()
        read = weight.detach() if way == "view" else weight

        def first_block(x):
            return model.blocks[0](x) * read.detach().sum()

        x = torch.ones(3, 64, device=device, requires_grad=True)
        for block in first_block, model.blocks[-2]:
            x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=is_reentrant)
        model.blocks[-1](x).sum().backward()
        run.optimizer.step()
        return run

    run = step(Run(device, blocks, "in backward"))
    run.assert_same_as(step(Run(device)))
    assert all(each.grad is None for each in run.model.parameters())


@pytest.mark.parametrize("budget", [None, "48K"])
def test_in_backward_sees_a_view_that_is_taken_after_the_gradient(device, budget):
    def step(is_offloaded):
        model = seeded(lambda: nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(4))))
        optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.5)
        if is_offloaded and budget:
            ferry.torch.offload(model, budget, device=device)
        if is_offloaded:
            ferry.torch.offload_optimizer(optimizer, in_backward=True)

        # Its recomputation saves the view while the last weight's step is yet to come.
        def block(x):
            return model[2](model[1]((x @ model[3].weight.detach()).tanh()).tanh())

        x = model[0](torch.ones(8, 64, device=device))
        x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)
        model[3](x).square().sum().backward()
        optimizer.step()
        return model

    assert_same_weights(step(True), step(False))


def test_a_stepped_weight_has_an_address_after_the_backward_pass(device):
    run = Run(device, None, "in backward")
    loss_of(run.model, device).backward()
    weight = run.model.blocks[0].up.weight
    if hasattr(torch.Tensor, "const_data_ptr"):
        assert weight.const_data_ptr() == weight.data_ptr()
    weight.requires_grad_(False)
    assert hasattr(weight, "__cuda_array_interface__") == weight.is_cuda


@pytest.mark.parametrize("blocks", [None, 4])
@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("way", ["detach", "data", "no_grad"])
def test_in_backward_refuses_to_recompute_from_a_stepped_weight(device, blocks, is_reentrant, way):
    run = Run(device, blocks, "in backward")
    model, last = run.model, run.model.blocks[-1].down

    def first_block(x):
        with torch.no_grad():
            weight = {"detach": last.weight.detach, "data": lambda: last.weight.data}.get(way)
            scale = weight().sum() if weight else last(x.repeat(1, 2))
        return model.blocks[0](x) * scale

    x = torch.ones(3, 64, device=device, requires_grad=True)
    x = torch.utils.checkpoint.checkpoint(first_block, x, use_reentrant=is_reentrant)
    with pytest.raises(RuntimeError, match="had already updated"):
        model.blocks[-1](model.blocks[-2](x)).sum().backward()
    assert type(copy.deepcopy(last.weight)) is nn.Parameter
    run.optimizer.step()
    assert {_absent.own_class(each) for each in model.parameters()} == {nn.Parameter}
    run.train([0])


def test_bad_input_changes_nothing(device, monkeypatch):
    class Global(torch.optim.SGD):
        def step(self):
            raise AssertionError

    run = Run(device, 4)
    weights = list(run.model.parameters())
    for error, words, optimizer in [
        (TypeError, "L-BFGS", torch.optim.LBFGS(weights)),
        (TypeError, "Global has a step of its own", Global(weights)),
        (TypeError, "no torch.optim.Optimizer", run.model),
        (ValueError, "differentiable", torch.optim.Adam(weights, differentiable=True)),
    ]:
        with pytest.raises(error, match=words):
            ferry.torch.offload_optimizer(optimizer)
    loss_of(run.model, device).backward()
    for action in (
        lambda: ferry.torch.offload_optimizer(run.optimizer),
        lambda: run.optimizer.step(),
    ):
        with monkeypatch.context() as patch:
            patch.setattr("ferry.torch._host_memory.available_bytes", lambda: 1024)
            with pytest.raises(MemoryError, match=r"offload_optimizer.*1 KiB"):
                action()
        assert_same_weights(run.model, seeded(Network))
        action()
    with pytest.raises(ValueError, match="already"):
        ferry.torch.offload_optimizer(run.optimizer)
    assert_same_weights(run.model, Run(device).train([0]).model)


@pytest.mark.parametrize("when", ["afterwards", "in backward"])
def test_an_interrupted_step_loses_no_weight_and_says_that_it_was_partial(device, when):
    plain, partial = Run(device, name="SGD").train([0]), 0
    before = copy.deepcopy(plain.state())
    after = plain.train([1]).model.state_dict()
    for line in range(50, 40000, 1999):
        run, words = Run(device, 4, when, "SGD").train([0]), ""
        loss = loss_of(run.model, device, 9)
        if when == "afterwards":
            loss.backward()
        with interrupted_at(line), torch.autograd.set_multithreading_enabled(False):
            try:
                loss.backward() if when == "in backward" else run.optimizer.step()
            except KeyboardInterrupt as error:
                words = str(error)
        state = run.model.state_dict()
        changing = [key for key in after if not torch.equal(before["model"][key], after[key])]
        is_new = {torch.equal(state[key].cpu(), after[key].cpu()) for key in changing}
        for key, value in state.items():
            assert any(torch.equal(value.cpu(), e[key].cpu()) for e in (before["model"], after))
        if is_new == {True, False}:
            partial += 1
            assert "partial" in words or when == "in backward"
    assert partial > 3


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_busy_gpu_and_a_side_stream_within_the_budget(cuda_torch, in_backward):
    def train(model, optimizer):
        for seed, stream in enumerate([torch.cuda.Stream(), torch.cuda.current_stream()] * 2):
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                loss = loss_of(model, "cuda", seed)
                torch.cuda._sleep(50_000_000)
                loss.backward()
                torch.cuda._sleep(50_000_000)
                optimizer.step()
                optimizer.zero_grad()
                del loss
        torch.cuda.synchronize()

    def train_offloaded():
        ferry.torch.offload(model, budget)
        optimizer = torch.optim.AdamW(model.parameters())
        ferry.torch.offload_optimizer(optimizer, in_backward=in_backward)
        train(model, optimizer)

    model, resident = seeded(Network, 32, 1024), seeded(Network, 32, 1024).cuda()
    train(resident, torch.optim.AdamW(resident.parameters()))
    budget = nbytes(model) // 3
    # cuBLAS takes a workspace for each stream and thread.
    assert peak_gpu_bytes(train_offloaded)[1] <= budget + (96 << 20)
    assert_same_weights(model, resident)
