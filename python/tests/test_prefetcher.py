import weakref

import numpy as np
import pytest
from support import assert_same_state

import ferry


def test_epochs_of_a_loader_that_reuses_its_buffer():
    class Loader:
        name, drawn = "mine", 0

        def __len__(self):
            return 5

        def __iter__(self):
            reused = np.empty(300_000)
            for step in range(5):
                reused[:], self.drawn = step, step + 1
                yield {"x": reused, "labels": np.arange(3), "step": step}

    loader = ferry.Prefetcher(Loader(), dtype="float32")
    assert (len(loader), loader.name) == (5, "mine")
    for _ in range(2):
        steps = []
        for batch in loader:
            steps.append((batch["step"], loader.drawn))
            assert (batch["x"].kind, batch["x"].dtype) == ("device", np.float32)
            assert (ferry.to_host(batch["x"]) == batch["step"]).all()
            assert ferry.to_host(batch["labels"]).tolist() == [0, 1, 2]
        assert steps == [(0, 2), (1, 3), (2, 4), (3, 5), (4, 5)]


@pytest.mark.parametrize("values", [[], [None], [0, "text", [1, 2], {}]])
def test_values_that_hold_no_array_pass_through(values):
    assert list(ferry.Prefetcher(iter(values))) == values


def test_the_loaders_exception_comes_after_its_batches():
    def loader():
        yield from np.zeros((2, 3))
        raise KeyError("lost")

    batches = iter(ferry.Prefetcher(loader()))
    assert [next(batches).shape, next(batches).shape] == [(3,), (3,)]
    with pytest.raises(KeyError, match="lost"):
        next(batches)


def test_it_keeps_no_batch_that_it_has_handed_over():
    batches = iter(ferry.Prefetcher(np.zeros((4, 3))))
    handed_over = weakref.ref(next(batches))
    assert handed_over() is None


def test_an_unknown_object_draws_one_warning():
    with pytest.warns(UserWarning, match="cannot look inside") as caught:
        list(ferry.Prefetcher([[np.zeros(1), object()]] * 3))
    assert len(caught) == 1


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(ValueError, match="device 99"):
        ferry.Prefetcher([], device=99)
    with pytest.raises(TypeError, match="not iterable"):
        ferry.Prefetcher(5)
    with pytest.raises(AttributeError, match="sampler"):
        _ = ferry.Prefetcher([]).sampler


def train(torch, device, workers, prefetch):
    """Both the data set and the step draw random numbers."""

    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 24

        def __getitem__(self, index):
            return torch.randn(8) + index

    torch.manual_seed(0)
    model = torch.nn.Linear(8, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    bare = torch.utils.data.DataLoader(Noisy(), 4, shuffle=True, num_workers=workers)
    like = torch if device.type == "cuda" else None
    loader = ferry.Prefetcher(bare, like=like) if prefetch else bare
    assert (len(loader), loader.sampler) == (6, bare.sampler)
    for _ in range(2):
        for batch in loader:
            x = batch.to(device) if torch.is_tensor(batch) else ferry.to_host(batch, like=torch)
            optimizer.zero_grad()
            model(x * torch.rand(8).to(device)).square().mean().backward()
            optimizer.step()
    return model.state_dict()


def test_seeded_runs_repeat(torch, device):
    first, *others = (train(torch, device, 0, prefetch=True) for _ in range(5))
    assert_same_state(others, [first] * 4)


def test_with_workers_the_weights_are_those_of_the_bare_loader(torch, device):
    assert_same_state(train(torch, device, 1, True), train(torch, device, 1, False))


def test_a_busy_gpu_reads_each_batch_before_its_memory_is_reused(cuda_torch):
    torch, sums = cuda_torch, []
    loader = (torch.full((1 << 22,), step) for step in range(20))
    for batch in ferry.Prefetcher(loader, like=torch):
        torch.cuda._sleep(20_000_000)
        sums.append(batch.sum())
    assert [each.item() >> 22 for each in sums] == list(range(20))


def test_only_a_few_small_plain_tensors_are_left_to_pytorch(torch):
    upload = ferry._frameworks.for_like(torch, None).upload_small
    small = torch.zeros(32, 64)
    assert [each.is_meta for each in upload([small, small[0, 0]], "meta")] == [True, True]
    for other in small.T, small.numpy(), small.to_sparse(), torch.zeros(1 << 15):
        assert upload([small, other], "meta") is None
    assert upload([small] * 17, "meta") is None
