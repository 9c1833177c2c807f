"""PyTorch, CuPy, JAX and Numba, on a real GPU. test_tensors.py has what needs none."""

import numpy as np
import pytest
from support import assert_same, baseline_stats, random_array, require

import ferry

# `torch.cuda._sleep` stands for a slow kernel. This is about 50 ms of an H100's clock.
CYCLES = 100_000_000


@pytest.fixture
def torch(cuda_torch):
    return cuda_torch


def test_torch_round_trips_of_every_type(torch):
    names = "bool int8 uint8 int16 int32 int64 uint16 float16 bfloat16 float32 float64 complex64"
    for name in [*names.split(), "complex128", "float8_e4m3fn", "float8_e5m2"]:
        dtype = getattr(torch, name)
        limit = 2 if name == "bool" else 256
        x = torch.randint(limit, (40, 60 * dtype.itemsize), dtype=torch.uint8).view(dtype)
        expected = x.view(torch.uint8).reshape(40, 60, -1)[:, ::2].transpose(0, 1).reshape(30, -1)
        for gpu in (
            ferry.to_device(x[:, ::2].T, like=torch),
            torch.from_dlpack(ferry.to_device(x[:, ::2].T)),
            x.cuda()[:, ::2].T,
        ):
            assert (gpu.dtype, gpu.device.type) == (dtype, "cuda")
            assert torch.equal(ferry.to_host(gpu, like=torch).view(torch.uint8), expected)


def test_conversion_rounds_as_torch_does(torch):
    x = torch.from_numpy(random_array(np.random.default_rng(1), 10**6, "f4")).nan_to_num()
    for dtype in (torch.float16, torch.bfloat16):
        result = ferry.to_device(x, dtype=dtype, like=torch, device=torch.device("cuda:0"))
        assert torch.equal(result.cpu(), x.to(dtype))


def test_like_torch_uses_torchs_pool_alone(torch):
    before = baseline_stats().device_in_use, torch.cuda.memory_allocated()
    held = ferry.to_device(np.ones(2**20), like=torch)
    assert ferry.stats().device_in_use == before[0]
    assert torch.cuda.memory_allocated() >= before[1] + held.nbytes


def test_numpy_arrays_of_any_form_become_tensors(torch):
    x = random_array(np.random.default_rng(1), (30, 20), "i4")
    for form in (x, x[::-1, ::2].T, x[3, 4, ...], x[:0], x.astype(">i4"), x > 0):
        assert_same(ferry.to_device(form, like=torch).cpu().numpy(), form.astype(form.dtype.name))


def test_a_new_tensor_waits_for_the_last_user_of_its_memory(torch):
    torch.cuda.init()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.zeros(1000, device="cuda").fill_(7)
        torch.cuda._sleep(CYCLES)
        reused = torch.empty(1000, device="cuda").fill_(7).data_ptr()
        arrived = ferry.to_device(np.ones(1000, "f4"), like=torch)
        assert (arrived.data_ptr(), arrived.sum().item()) == (reused, 1000)


def test_parameters_are_read_and_written_and_autograd_notices(torch):
    weight = torch.nn.Parameter(torch.ones(3, device="cuda"))
    loss = (weight * weight).sum()
    ferry.copy(np.full(3, 2, "f4"), weight)
    assert ferry.to_host(weight).tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("how", ["current", "named", "other named", "borrowed"])
def test_a_tensor_on_a_side_stream_is_read_when_finished(torch, how):
    own = ferry.to_device(np.zeros(2**20, "f4"))
    x = torch.from_dlpack(own)
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(CYCLES)
        x.fill_(7)
        if how in ("current", "other named"):
            result = ferry.to_host(x, stream=None if how == "current" else torch.cuda.Stream())
    if how in ("named", "borrowed"):
        result = ferry.to_host(x, stream=side) if how == "named" else ferry.to_host(own)
    assert (result == 7).all()


def test_torch_waits_for_a_copy_in_flight_and_released_memory_for_torch(torch):
    side, other = torch.cuda.Stream(), torch.cuda.Stream()
    source = ferry.empty(2**20, kind="pinned", like=torch).fill_(7)
    own = ferry.to_device(np.zeros(2**20, "f4"))
    with torch.cuda.stream(side):
        torch.cuda._sleep(CYCLES)
    transfer = ferry.copy_async(source, own, stream=side)
    assert not transfer.done()
    with torch.cuda.stream(other):
        first = torch.from_dlpack(own).sum()
        torch.cuda._sleep(CYCLES)
        second = torch.from_dlpack(own).sum()
    del transfer, own
    spoilers = [ferry.to_device(np.zeros(2**20, "f4")) for _ in range(3)]
    other.synchronize()
    assert (first.item(), second.item(), len(spoilers)) == (7 * 2**20, 7 * 2**20, 3)


def test_copy_async_can_be_captured_by_torch(torch):
    source, target = torch.zeros(99).pin_memory(), torch.zeros(99, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ferry.copy_async(source, target)
    source.fill_(3)
    graph.replay()
    assert target.sum().item() == 297


def slow_kernel(cupy):
    return cupy.RawKernel(
        'extern "C" __global__ void slow(int* x) {'
        f"for (long long t = clock64(); clock64() - t < {CYCLES};); x[0] = 7; }}",
        "slow",
    )


def test_cupy_round_trips_and_streams(cupy):
    x = random_array(np.random.default_rng(1), (600, 700), "i4")
    gpu = ferry.to_device(x.T, like=cupy, device=cupy.cuda.Device(0))
    assert_same(gpu.get(), x.T)
    assert_same(ferry.to_host(gpu[::-1, ::2]), x.T[::-1, ::2])
    for borrow in (cupy.asarray, cupy.from_dlpack):
        assert_same(borrow(ferry.to_device(x)[1:]).get(), x[1:])
    slow = slow_kernel(cupy)
    with cupy.cuda.Stream(non_blocking=True):
        slow((1,), (1,), (gpu,))
        assert ferry.to_host(gpu)[0, 0] == 7


def test_jax_round_trips(jax):
    x = np.arange(600_000, dtype="f4").reshape(600, -1)
    gpu = jax.dlpack.from_dlpack(ferry.to_device(x, device=jax.devices()[0]))
    assert_same(ferry.to_host(gpu.T + 1), x.T + 1)
    assert_same(ferry.to_host(gpu.astype("bfloat16")), np.asarray(gpu.astype("bfloat16")))
    assert_same(ferry.to_host(ferry.to_device(jax.device_put(x, jax.devices("cpu")[0]))), x)
    with pytest.raises(ValueError, match="read-only"):
        ferry.copy(x, gpu)


def test_numba_round_trips(numba_cuda):
    x = np.arange(12.0).reshape(3, 4)
    stream = numba_cuda.stream()
    gpu = numba_cuda.to_device(x, stream=stream)
    assert_same(ferry.to_host(gpu[:, 1:]), x[:, 1:])
    ferry.copy(x + 1, gpu, stream=stream)
    assert_same(gpu.copy_to_host(), x + 1)
    assert_same(numba_cuda.as_cuda_array(ferry.to_device(x)).copy_to_host(), x)


def small_model(torch, seed):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(512, 256), torch.nn.LayerNorm(256), torch.nn.Linear(256, 1)
    return torch.nn.Sequential(*layers).cuda()


def test_training_through_prefetch_reaches_the_same_weights(torch):
    data = torch.utils.data.TensorDataset(torch.randn(20480, 512), torch.randn(20480, 1))
    loader = torch.utils.data.DataLoader(data, batch_size=1024, num_workers=2)

    def train(batches):
        model = small_model(torch, 0)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for x, y in batches:
            torch.cuda._sleep(CYCLES // 5)
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
        return list(model.parameters())

    plain = train((x.cuda(), y.cuda()) for x, y in loader)
    assert all(map(torch.equal, plain, train(ferry.prefetch(loader, depth=2, like=torch))))


@pytest.mark.parametrize("name", ["torch", "cupy"])
def test_a_prefetched_batch_is_not_reused_under_queued_work(torch, cupy, name):
    loader = (np.full(2**20, step, "f4") for step in range(12))
    sums = []
    for batch in ferry.prefetch(loader, like={"torch": torch, "cupy": cupy}[name]):
        torch.cuda._sleep(CYCLES // 5)
        sums.append(batch.max())
    assert [float(each) for each in sums] == list(range(12))


@pytest.mark.parametrize("like", ["torch", None])
@pytest.mark.parametrize("kind", ["device", "pinned"])
def test_prefetch_follows_torchs_current_stream(torch, kind, like):
    x = ferry.empty(2**20, kind=kind, like=torch).zero_()
    sevens = torch.full((2**20,), 7.0, device="cuda")
    options = {"like": like and torch}
    list(ferry.prefetch([x], **options))  # A first allocation could wait for the GPU by chance.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(CYCLES)
        x.copy_(sevens, non_blocking=True)
        batch = next(ferry.prefetch([x], **options))
        assert (ferry.to_host(batch) == 7).all()


@pytest.mark.parametrize("kind", ["device", "pinned"])
def test_prefetch_follows_cupys_current_stream(cupy, kind):
    x, on_gpu = ferry.empty(9, "int32", kind=kind, like=cupy), cupy.zeros(9, "int32")
    x[:] = 0
    slow = slow_kernel(cupy)
    slow.compile()
    list(ferry.prefetch([x], like=cupy))
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        slow((1,), (1,), (x if kind == "device" else on_gpu,))
        if kind == "pinned":
            on_gpu.data.copy_to_host_async(x.ctypes.data, x.nbytes, stream)
        assert next(ferry.prefetch([x], like=cupy)).get()[0] == 7


def test_what_an_objects_to_computes_is_complete_and_not_reused(torch):
    class Batch:
        def __init__(self, x):
            self.x = x

        def to(self, device):
            moved = self.x.to(device)
            torch.cuda._sleep(CYCLES // 20)
            return Batch(moved + 1)

    loader = (Batch(torch.full((2**20,), float(step))) for step in range(12))
    largest = []
    for batch in ferry.prefetch(loader, like=torch):
        first = batch.x.max()
        torch.cuda._sleep(CYCLES // 5)
        largest.append((first, batch.x.max()))
    assert [(a.item(), b.item()) for a, b in largest] == [(n, n) for n in range(1, 13)]


def test_gpu_tensors_without_memory_are_refused(torch):
    freed = torch.ones(4096, device="cuda")
    part = freed[1024:]
    freed.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage"):
        ferry.to_host(part)
    with require("torch._subclasses.fake_tensor").FakeTensorMode():
        fake = torch.ones(4096, device="cuda")[1024:]
    with pytest.raises(TypeError, match="FakeTensor"):
        ferry.to_host(fake)


def test_torch_knows_a_shared_pinned_array_as_pinned(torch):
    torch.cuda.init()
    assert torch.from_dlpack(ferry.empty(9, kind="pinned")).is_pinned()


def test_a_model_loaded_through_ferry_gives_the_same_outputs(torch, tmp_path):
    reference = require("safetensors.torch")
    trained, x = small_model(torch, 1), torch.randn(8, 512, device="cuda")
    reference.save_file(trained.state_dict(), tmp_path / "theirs")
    ferry.save(tmp_path / "ours", trained.state_dict())
    models = [small_model(torch, 2) for _ in range(3)]
    models[0].load_state_dict(ferry.load(tmp_path / "theirs", like=torch))
    ferry.copy(ferry.open(tmp_path / "theirs"), models[1].state_dict())
    models[2].load_state_dict(reference.load_file(tmp_path / "ours"))
    assert all(torch.equal(model(x), trained(x)) for model in models)
