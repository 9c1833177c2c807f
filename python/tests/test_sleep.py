import gc

import pytest
from models import Network, Quantised, nbytes, nn, quantise, seeded, tokens, torch
from support import assert_same_state

import ferry.torch


class Training:
    def __init__(self, device, **sizes):
        self.device = device
        self.model = seeded(Network, 2, **sizes).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.step()

    def step(self):
        """It starts with the gradients that the last step left."""
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.model(tokens(self.device)).square().mean().backward()
        self.optimizer.step()

    def state(self):
        return self.model.state_dict(), self.optimizer.state_dict()


def test_training_goes_on_as_if_it_had_not_slept(device):
    run, plain = Training(device), Training(device)
    parameters = list(run.model.parameters())
    for _ in range(2):
        ferry.torch.sleep(run.model)
        ferry.torch.sleep(run.model, run.optimizer)
        ferry.torch.wake(run.optimizer)
        ferry.torch.wake(run.model, run.optimizer)
        run.step()
        plain.step()
    assert_same_state(run.state(), plain.state())
    assert list(map(id, run.model.parameters())) == list(map(id, parameters))
    assert {type(each) for each in parameters} == {nn.Parameter}
    assert run.model.head.weight is run.model.embed.weight


def test_a_buffer_that_is_a_view_gives_up_its_memory(device):
    model = nn.Linear(4, 4, device=device)
    model.register_buffer("mask", torch.ones(64, 64, device=device).tril().view(1, 64, 64))
    memory = torch.multiprocessing.reductions.StorageWeakRef(model.mask.untyped_storage())
    ferry.torch.sleep(model)
    assert memory.expired()
    ferry.torch.wake(model)
    assert torch.equal(model.mask[0], torch.ones(64, 64, device=device).tril())


def test_pytorchs_cache_is_emptied_when_there_is_no_room_to_code_in(device, monkeypatch):
    model, emptied, compress = nn.Linear(4, 4, device=device), [], ferry.compress
    expected = model.weight.clone()

    def compress_if_emptied(arrays):
        if not emptied:
            raise MemoryError
        return compress(arrays)

    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
    monkeypatch.setattr(ferry, "compress", compress_if_emptied)
    ferry.torch.sleep(model)
    ferry.torch.wake(model)
    assert torch.equal(model.weight, expected)


def test_a_sleeping_model_holds_no_memory_and_refuses_use(device):
    run, plain = Training(device), Training(device)
    weight = run.model.embed.weight
    memory = [
        torch.multiprocessing.reductions.StorageWeakRef(each.untyped_storage())
        for each in (weight, weight.grad, run.optimizer.state[weight]["exp_avg"])
    ]
    ferry.torch.sleep(run.model, run.optimizer)
    assert all(each.expired() for each in memory)
    assert (weight.shape, weight.device, weight.requires_grad) == ((100, 64), device, True)
    for action in [
        lambda: run.model(tokens(device)),
        lambda: torch.compile(run.model, backend="eager")(tokens(device)),
        lambda: weight.data,
        lambda: weight.grad.sum(),
        run.model.state_dict,
        run.model.half,
        run.optimizer.step,
    ]:
        with pytest.raises(RuntimeError, match=r"asleep.*wake\(\)"):
            action()
    with pytest.raises(ValueError, match="asleep"):
        ferry.torch.offload(run.model, "1G", device=device)
    ferry.torch.wake(run.model, run.optimizer)
    assert_same_state(run.state(), plain.state())


def test_views_and_quantised_weights_survive(device):
    model = ferry.torch.move(quantise(seeded(Network, 2)), device)
    model.register_buffer("column", model.embed.weight.detach()[:, 3])
    expected = model(tokens(device))
    ferry.torch.sleep(model)
    with pytest.raises(RuntimeError, match="asleep"):
        model.blocks[0].up.weight.sum()
    ferry.torch.wake(model)
    assert type(model.blocks[0].up.weight) is Quantised
    assert_same_state(model(tokens(device)), expected)
    model.column.fill_(7)
    assert (model.embed.weight[:, 3] == 7).all()


def test_failures_change_nothing(device, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    run, plain = Training(device), Training(device)
    with pytest.raises(TypeError, match="list is no module or optimizer"):
        ferry.torch.sleep(run.model, [run.optimizer])
    with monkeypatch.context() as patch:
        patch.setattr("ferry.torch._host_memory.available_bytes", lambda: 0)
        with pytest.raises(MemoryError, match="KiB of host memory"):
            ferry.torch.sleep(run.model, run.optimizer)
    assert_same_state(run.state(), plain.state())
    ferry.torch.sleep(run.model, run.optimizer)
    with monkeypatch.context() as patch:
        patch.setattr("ferry.torch._devices.Upload.result", full)
        with pytest.raises(torch.OutOfMemoryError):
            ferry.torch.wake(run.model, run.optimizer)
    ferry.torch.wake(run.model, run.optimizer)
    assert_same_state(run.state(), plain.state())


def test_a_model_on_the_cpu_stays_awake():
    model = seeded(Network, 1)
    ferry.torch.sleep(model)
    assert_same_state(model(tokens("cpu")), seeded(Network, 1)(tokens("cpu")))


def test_the_driver_gets_the_memory_back(cuda_torch):
    run = Training("cuda", width=2048)
    gc.collect()
    torch.cuda.empty_cache()
    before, model_bytes = torch.cuda.memory_reserved(), nbytes(run.model)
    ferry.torch.sleep(run.model, run.optimizer)
    # The gradients and Adam's two moments are each as large as the model.
    assert before - torch.cuda.memory_reserved() > 0.9 * 4 * model_bytes
    assert ferry.stats().device_cached == 0
