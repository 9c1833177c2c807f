"""However a program reaches an offloaded weight, it reads the right value and its writes stick."""

import concurrent.futures
import copy
import threading

import pytest
from models import Block, Network, Quantised, nbytes, nn, quantise, seeded, tokens, torch
from support import assert_same_state, interrupted_at, require

import ferry.torch
from ferry.torch import _absent, _store

BLOCK = nbytes(Block())


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def both_ways(device, program, build=Network, budget=3 * BLOCK):
    """Checks that `program(model)` gives and leaves the same values with and without ferry."""
    model, plain = seeded(build).to(device), seeded(build).to(device)
    ferry.torch.offload(model, budget, device=device)
    results = []
    for each in model, plain:
        torch.manual_seed(1)
        results.append(program(each))
    assert_same_state(*results)
    assert_same_state(model.state_dict(), plain.state_dict())
    return model


def bytes_present(tensors):
    present = [each.untyped_storage() for each in tensors if "ferry" not in repr(each)]
    return sum({each.data_ptr(): each.nbytes() for each in present}.values())


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize(
    "read",
    [
        torch.tensor,
        lambda weight: torch.as_tensor(weight, dtype=torch.float64),
        lambda weight: torch.ones(1, device=weight.device).new_tensor(weight),
        lambda weight: torch.empty(0, device=weight.device).set_(weight),
        lambda weight: nn.Parameter(weight.data),
        lambda weight: type(weight)(weight.data + 1),
        lambda weight: torch.from_dlpack(weight.requires_grad_(False)),
    ],
)
def test_reads_that_python_does_not_see(device, read):
    def program(model):
        values = [read(block.up.weight) for block in model.blocks]
        return model(tokens(device)), values

    both_ways(device, program)


def test_what_would_outlast_the_values_is_refused(device):
    model = both_ways(device, lambda _: None)
    weight, other = model.blocks[0].up.weight, torch.ones(3, device=device)
    for action in (
        lambda: setattr(other, "data", weight),
        lambda: [each.data_ptr() for each in model.parameters()],
    ):
        with pytest.raises(RuntimeError, match=r"no address.*\.data"):
            action()
    assert other.sum() == 3


def test_addresses_tell_tied_weights_from_others(device):
    def program(model):
        weights = (
            model.embed.weight,
            model.head.weight,
            *(each.up.weight for each in model.blocks[:4]),
        )
        return len({each.data_ptr() for each in weights}), model(tokens(device))

    assert bytes_present(both_ways(device, program).parameters()) == 0


def test_copies_of_a_part_are_ordinary_modules(device):
    def program(model):
        deep, shallow = copy.deepcopy(model.blocks[1]), copy.copy(model.blocks[2])
        shallow._modules = {**shallow._modules, "up": deep.up}
        deep.down.weight.mul_(2)
        return [each(model.embed.weight[:3] + 0) for each in (deep, shallow, *model.blocks[1:3])]

    model = both_ways(device, program)
    with pytest.raises(TypeError, match="cannot be copied"):
        model.blocks[0]._replicate_for_data_parallel()


def test_functional_calls_and_transforms_leave_the_callers_tensors_alone(device):
    def program(model):
        mine = {name: each * 0.5 for name, each in model.named_parameters()}
        x = tokens(device)
        outputs = [torch.func.functional_call(model, mine, x) for _ in range(2)]
        assert {type(each) for each in mine.values()} == {torch.Tensor}
        both = {name: torch.stack([each, each * 3]) for name, each in mine.items()}
        outputs.append(torch.vmap(lambda one: torch.func.functional_call(model, one, x))(both))
        row = torch.ones(64, device=device)
        return outputs, torch.func.jvp(model.blocks[5], (row,), (row,))

    both_ways(device, program)


def test_gradients_through_a_weight_that_is_used_directly(device):
    def program(model):
        x = torch.ones(3, 64, device=device, requires_grad=True)
        with torch.enable_grad():
            loss = sum((x * each.scale @ each.up.weight.T).square().sum() for each in model.blocks)
        model(tokens(device))
        return torch.autograd.grad(loss, [x, model.blocks[2].up.weight])

    both_ways(device, program)


@pytest.fixture
def one_rank(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield torch.distributed
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("holds_state_dict", [False, True])
@pytest.mark.parametrize("reach", [lambda weight: weight, lambda weight: weight.data])
@pytest.mark.parametrize("async_op", [False, True])
def test_collectives_write_weights(device, one_rank, reach, async_op, holds_state_dict):
    def program(model):
        state = model.state_dict() if holds_state_dict else None
        works = []
        for weight in model.parameters():
            one_rank.broadcast(reach(weight), 0)
            works.append(
                one_rank.scatter(reach(weight), [torch.rand_like(weight)], async_op=async_op)
            )
        for work in filter(None, works):
            work.wait()
        return model(tokens(device)), state

    both_ways(device, program)


def test_a_weight_stays_while_cpp_holds_it_after_an_operator(device):
    model = both_ways(device, lambda _: None)
    weight = model.blocks[0].up.weight.requires_grad_(False)
    view = torch.empty(0, device=device).set_(weight)
    holder = weight.__dlpack__()
    del view
    model.blocks[5].up.weight.sum()
    assert "ferry" not in repr(weight)
    assert_same_state(torch.from_dlpack(holder), seeded(Network).blocks[0].up.weight)


def test_writes_through_lists_of_data(device):
    def program(model):
        data = [each.data for each in model.parameters()]
        model(tokens(device))
        torch._foreach_copy_(data, [torch.rand_like(each) / 9 for each in data])
        del data
        return model(tokens(device))

    model = both_ways(device, program)
    assert bytes_present([*model.parameters(), *model.buffers()]) == 0


def test_averaged_weights_are_swapped_in_and_out(device):
    def program(model):
        averages, kept = [each * 0.5 for each in model.parameters()], []
        for weight, average in zip(model.parameters(), averages, strict=True):
            kept.append(weight.data)
            weight.data = average
        outputs = [model(tokens(device))]
        averages[3].add_(1)
        outputs.append(model(tokens(device)))
        for weight, old in zip(model.parameters(), kept, strict=True):
            weight.data = old
        return [*outputs, model(tokens(device))], averages

    model = both_ways(device, program)
    model(tokens(device))
    assert bytes_present(model.parameters()) == 0


def test_replacing_every_weights_data_stays_within_the_budget(device):
    model = both_ways(device, lambda _: None)
    for weight in model.parameters():
        weight.data = weight.data * 2
        assert bytes_present(model.parameters()) <= BLOCK


def test_a_state_dict_is_the_weights(device, tmp_path):
    torch.manual_seed(5)
    ferry.save(tmp_path / "other", Network().state_dict())

    def program(model):
        state = model.state_dict()
        assert state["head.weight"].data_ptr() == state["embed.weight"].data_ptr()
        outputs = [model(tokens(device))]
        ferry.load(tmp_path / "other", into=state)
        outputs.append(model(tokens(device)))
        state["blocks.3.up.bias"][1:].mul_(2)
        model.blocks[4].up.bias.data[1:].mul_(3)
        return outputs, model(tokens(device)), copy.deepcopy(state)

    both_ways(device, program, budget=5 * BLOCK)


def test_views_from_before_go_on_sharing(device):
    model, plain = seeded(Network).to(device), seeded(Network).to(device)
    views = [each.blocks[2].up.weight.detach()[3] for each in (model, plain)]
    handle = ferry.torch.offload(model, 3 * BLOCK, device=device)
    for step in lambda: None, handle.remove:
        step()
        for view in views:
            view.add_(1)
        assert_same_state(model(tokens(device)), plain(tokens(device)))


class Observed(Block):
    """Updates statistics in `forward`, of which none counts as a write, and one is resized."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(9))
        self.register_buffer("variance", torch.ones(9))
        self.register_buffer("seen", torch.zeros(1))
        self.quantise = torch.ao.quantization.FusedMovingAvgObsFakeQuantize()

    def forward(self, x):
        self.up.bias.data += 0.5
        self.seen.resize_(len(self.seen) + 1)[-1] = x.sum()
        self.scale = self.scale * 0.9
        x = nn.functional.batch_norm(x, self.mean, self.variance, training=True)
        return self.quantise(super().forward(x))


@pytest.mark.filterwarnings("ignore")
def test_writes_in_forward(device):
    def build():
        model = Network()
        model.blocks = nn.ModuleList(Observed() for _ in range(8))
        return model

    both_ways(device, lambda model: [model(tokens(device, seed)) for seed in range(3)], build)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("start", ["cpu", None])
def test_the_budget_covers_computed_attributes(device, start):
    def build():
        return nn.Sequential(*[nn.utils.weight_norm(nn.Linear(64, 64)) for _ in range(12)])

    model, plain = seeded(build).to(start or device), seeded(build).to(device)
    budget, x = nbytes(model), torch.ones(64, device=device)
    ferry.torch.offload(model, budget, device=device)
    for _ in range(3):
        assert_same_state(model(x), plain(x))
        assert (
            bytes_present([*model.parameters(), *(each.weight for each in model)]) <= budget * 0.8
        )


def test_threads_take_turns(device):
    model, plain = both_ways(device, lambda _: None), seeded(Network).to(device)
    start = threading.Barrier(4)

    @torch.no_grad()
    def serve(seed):
        start.wait()
        return [model(tokens(device, seed)) for _ in range(4)]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for seed, outputs in enumerate(pool.map(serve, range(4))):
            assert_same_state(outputs, [plain(tokens(device, seed))] * 4)


def test_a_forward_may_run_its_blocks_in_threads(device):
    class Parallel(Network):
        def forward(self, tokens):
            x = self.embed(tokens)
            with concurrent.futures.ThreadPoolExecutor(3) as pool:
                return list(pool.map(torch.no_grad()(lambda block: block(x)), self.blocks))

    both_ways(device, lambda model: model(tokens(device)), Parallel)


def test_a_weight_stays_while_another_threads_call_has_it(device):
    model, plain = both_ways(device, lambda _: None), seeded(Network).to(device)
    has_begun, pass_has_ended, reads = threading.Event(), threading.Event(), []

    def slow_operation(weight):
        address = weight.data_ptr()
        has_begun.set()
        pass_has_ended.wait()
        return type(weight).__name__, weight.data_ptr() == address, weight.clone()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:

        def start_reading(module, _):
            reads.append(pool.submit(lambda: slow_operation(module.weight)))
            has_begun.wait()

        hook = model.blocks[1].up.register_forward_pre_hook(start_reading)
        model(tokens(device))
        pass_has_ended.set()
        assert_same_state(reads.pop().result(), ("Parameter", True, plain.blocks[1].up.weight))
    hook.remove()
    model(tokens(device))
    assert bytes_present(model.parameters()) == 0


def test_a_write_on_a_side_stream_sticks(cuda_torch):
    def program(model):
        side = torch.cuda.Stream()
        for weight in model.parameters():
            data = weight.data
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.cuda._sleep(2_000_000)
                data.mul_(0.5)
            del data
        torch.cuda.synchronize()

    both_ways("cuda", program)


def test_ctrl_c_anywhere_in_offload_leaves_the_model_as_it_was(device):
    model, plain = seeded(Network, 3, 8), seeded(Network, 3, 8)
    for line in range(0, 10**6, 29):
        handle = None
        with interrupted_at(line):
            handle = ferry.torch.offload(model, nbytes(model) * 3 // 4, device=device)
        if handle is not None:
            break
        assert "forward" not in vars(model)
        assert_same_state(model(tokens("cpu")), plain(tokens("cpu")))
    assert line > 1000


class Strict(Quantised):
    """Uses its own methods to flatten itself, as quanto's tensors do."""

    def __tensor_flatten__(self):
        return ["codes", "scale"], self.stride()

    @staticmethod
    def __tensor_unflatten__(inner, context, shape, strides):
        return Strict(inner["codes"], inner["scale"])


class StrictLinear(nn.Linear):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        assert (type(self.weight), type(self.weight.codes)) == (Strict, torch.Tensor)
        destination[prefix + "codes"] = self.weight.codes


def test_subclasses_and_modules_that_check_their_own_types(device):
    def build():
        model = quantise(Network())
        for block in model.blocks:
            block.up.__class__, block.up.weight.__class__ = StrictLinear, Strict
        return ferry.torch.move(model, device)

    def program(model):
        return model(tokens(device)), model.state_dict(), list(model.state_dict(keep_vars=True))

    model, plain = seeded(build), seeded(build)
    ferry.torch.sleep(model)
    with pytest.raises(TypeError, match="Strict, which wraps other tensors"):
        ferry.to_host(plain.blocks[0].up.weight)
    ferry.torch.wake(model)
    ferry.torch.offload(model, 3 * BLOCK, device=device)
    assert_same_state(program(model), program(plain))


def test_conversions_that_do_not_grow_the_model(device):
    def program(model):
        assert model.to(device, torch.bfloat16) is model
        return model(tokens(device))

    model = both_ways(device, program)
    assert bytes_present([*model.parameters(), *model.buffers()]) == 0


def test_lightning_predicts_twice(cuda_torch, tmp_path):
    lightning = require("lightning")

    class Predictor(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = seeded(Network)

        def forward(self, batch):
            assert ("ferry" in repr(self.model.blocks[0].up.weight)) == (self is offloaded)
            return self.model(batch)

    offloaded, plain = Predictor(), Predictor()
    handle = ferry.torch.offload(offloaded.model, 3 * BLOCK)
    trainer = lightning.Trainer(devices=1, logger=False, default_root_dir=tmp_path)
    for _ in range(2):
        batches = torch.utils.data.DataLoader(tokens("cpu"))
        assert_same_state(*(trainer.predict(each, batches) for each in (offloaded, plain)))
        assert {each.device.type for each in offloaded.parameters()} == {"cpu"}
    handle.remove()
    assert "_apply" not in vars(offloaded.model)


def test_a_capture_is_refused(cuda_torch):
    model, x = both_ways("cuda", lambda _: None), tokens("cuda")
    with pytest.raises(RuntimeError, match="CUDA graph"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        model(x + 0)
    assert_same_state(model(x), seeded(Network).cuda()(x))


def test_a_view_that_another_thread_takes_as_a_weight_leaves_is_seen(device, monkeypatch):
    model, views = seeded(Network), []
    ferry.torch.offload(model, nbytes(Block()), device=device)
    make_absent = _store.make_absent

    def after_a_view(entries):
        if not views and _absent.owner_of(model.blocks[2].up.weight) is None:
            views.append(model.blocks[2].up.weight.detach())
        make_absent(entries)

    monkeypatch.setattr(_store, "make_absent", after_a_view)
    with torch.no_grad():
        model(tokens(device))
        views.pop().fill_(7)
        assert (model.blocks[2].up.weight == 7).all()
