import gc

import pytest
from models import Network, Quantised, nbytes, nn, quantise, seeded, tokens, torch
from support import assert_same_state, baseline_stats, interrupted_at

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

    def compress_if_emptied(arrays, device):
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
    expected = model(tokens(device)).detach()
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
        patch.setattr("ferry.torch._devices.Upload.take", full)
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


def test_a_pending_backward_pass_raises_until_wake(device):
    model, plain = (seeded(Network, 2).to(device) for _ in range(2))
    loss = model(tokens(device)).square().sum()
    memory = torch.multiprocessing.reductions.StorageWeakRef(model.head.weight.untyped_storage())
    if hasattr(loss.grad_fn.next_functions[0][0]._raw_saved_self, "data"):
        ferry.torch.sleep(model)
        assert memory.expired()
        with pytest.raises(RuntimeError, match="asleep"):
            loss.backward(retain_graph=True)
        ferry.torch.wake(model)
    else:
        with pytest.raises(RuntimeError, match="pending backward pass"):
            ferry.torch.sleep(model)
    loss.backward()
    plain(tokens(device)).square().sum().backward()
    assert_same_state(*([each.grad for each in one.parameters()] for one in (model, plain)))


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_views_sleep_and_wake_with_their_model(device, tmp_path):
    run = Training(device)
    weight = run.model.embed.weight
    run.model.table = [torch.ones(4096, device=device)]
    state, row = run.state(), weight.detach()[3]
    ferry.torch.sleep(run.model, run.optimizer)
    for action in [
        row.sum,
        run.model.table[0].sum,
        lambda: torch.tensor(weight),
        lambda: torch.empty(0, device=device).set_(weight),
        lambda: ferry.save(tmp_path / "state", state[0]),
        lambda: ferry.save(tmp_path / "state", run.optimizer.state_dict()),
    ]:
        with pytest.raises(RuntimeError, match="asleep"):
            action()
    ferry.torch.wake(run.model, run.optimizer)
    row.fill_(7)
    assert (state[0]["embed.weight"][3] == 7).all()
    assert_same_state(state[0], run.model.state_dict())


def test_what_a_model_lets_go_of_while_asleep_wakes_too(device):
    run, plain = Training(device), Training(device)
    gradient = run.model.embed.weight.grad
    ferry.torch.sleep(run.model)
    run.model.zero_grad()
    ferry.torch.wake(run.model)
    assert_same_state(gradient, plain.model.embed.weight.grad)


def test_a_later_sleep_sends_only_what_has_changed(device, monkeypatch):
    model, sent, compress = seeded(Network, 2).to(device), [], ferry.compress
    monkeypatch.setattr(
        ferry, "compress", lambda flats, device: sent.extend(flats) or compress(flats)
    )

    def bytes_sent():
        expected = {name: each.clone() for name, each in model.state_dict().items()}
        ferry.torch.sleep(model)
        ferry.torch.wake(model)
        assert_same_state(dict(model.state_dict()), expected)
        total = sum(each.nbytes for each in sent)
        sent.clear()
        return total

    assert [bytes_sent(), bytes_sent()] == [nbytes(model), 0]
    model.blocks[1].up.weight.data[7, 7] *= -1
    assert bytes_sent() == model.blocks[1].up.weight.nbytes
    ferry.trim()
    assert bytes_sent() == nbytes(model)


def test_a_model_that_is_dropped_asleep_frees_its_host_memory(device):
    # An earlier test's model may take a second collection to go.
    gc.collect()
    before = baseline_stats().pinned_in_use
    run = Training(device)
    run.model.register_buffer("mask", torch.ones(64, 64, device=device).tril()[1:])
    ferry.torch.sleep(run.model, run.optimizer)
    assert ferry.stats().pinned_in_use > before
    del run
    gc.collect()
    assert baseline_stats().pinned_in_use == before


def test_memory_that_another_library_holds_is_refused(device):
    model = nn.Linear(4, 4, device=device)
    capsule = model.bias.detach().__dlpack__()
    with pytest.raises(RuntimeError, match="memory of bias is in use"):
        ferry.torch.sleep(model)
    assert torch.equal(torch.from_dlpack(capsule), model.bias)
    ferry.torch.sleep(model)


def test_sleep_straight_after_a_background_save(device, tmp_path):
    run, plain = Training(device), Training(device)
    pending = ferry.save_async(tmp_path / "model", run.model.state_dict())
    ferry.torch.sleep(run.model)
    pending.wait()
    saved = ferry.load(tmp_path / "model", like=torch, device="cpu")
    assert_same_state(dict(saved), dict(plain.model.state_dict()))


def test_an_optimizer_sleeps_with_what_it_alone_holds(device):
    model = nn.Linear(64, 64, device=device)
    master = nn.Parameter(model.weight.detach().double())
    optimizer = torch.optim.Adam([master, *model.parameters()])
    (master.sum() + model.weight.sum()).backward()
    optimizer.step()
    expected = master.clone()
    ferry.torch.sleep(optimizer)
    assert ["ferry" in repr(each) for each in (master, master.grad)] == [True, True]
    assert ["ferry" in repr(each) for each in (model.weight, model.weight.grad)] == [False, False]
    ferry.torch.sleep(model)
    ferry.torch.wake(optimizer)
    assert torch.equal(master, expected)
    with pytest.raises(RuntimeError, match="asleep"):
        optimizer.step()
    assert optimizer.state[master]["step"] == 1


@pytest.mark.filterwarnings("ignore")
def test_buckets_of_gradients_and_parameters_stay_shared(device, tmp_path):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def train(sleeps):
        model = nn.parallel.DistributedDataParallel(
            seeded(Network, 2).to(device), gradient_as_bucket_view=True
        )
        model.register_comm_hook(None, halve)
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.Adam, parameters_as_bucket_view=True
        )
        for step in range(4):
            optimizer.zero_grad(set_to_none=False)
            model(tokens(device, step)).square().mean().backward()
            if sleeps:
                bucket = model.module.embed.weight.grad.untyped_storage()._cdata
                ferry.torch.sleep(model, optimizer)
                assert torch.UntypedStorage._new_with_weak_ptr(bucket).nbytes() == 0
                ferry.torch.wake(model, optimizer)
            optimizer.step()
            optimizer._buckets[0][0].mul_(0.9)
        return model.state_dict(), [each.grad for each in model.parameters()]

    def halve(_, bucket):
        """With one rank, only a hook shows whether the gradients are the bucket."""
        future = torch.futures.Future()
        future.set_result(bucket.buffer().mul_(0.5))
        return future

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        assert_same_state(train(True), train(False))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("interrupted", [ferry.torch.sleep, ferry.torch.wake])
def test_ctrl_c_anywhere_loses_nothing(device, interrupted):
    model, plain = (seeded(Network, 1, 8).to(device) for _ in range(2))
    for line in range(0, 10**6, 23):
        if interrupted is ferry.torch.wake:
            ferry.torch.sleep(model)
        is_complete = False
        with interrupted_at(line):
            interrupted(model)
            is_complete = True
        ferry.torch.wake(model)
        for each in model, plain:
            each.embed.weight.data[2] += 1
        assert_same_state(model(tokens(device)), plain(tokens(device)))
        if is_complete:
            break
    assert line > 200
