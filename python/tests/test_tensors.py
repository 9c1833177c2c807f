"""PyTorch's tensors on the CPU, which either back end can copy."""

import numpy as np
import pytest
from support import assert_same, random_array, require, run_python

import ferry


def test_round_trips_of_every_type(torch):
    names = "bool int8 uint8 int16 int32 int64 uint16 float16 bfloat16 float32 float64 complex64"
    for name in [*names.split(), "complex128", "float8_e4m3fn", "float8_e5m2"]:
        dtype = getattr(torch, name)
        limit = 2 if name == "bool" else 256
        x = torch.randint(limit, (40, 60 * dtype.itemsize), dtype=torch.uint8).view(dtype)
        expected = x.view(torch.uint8).reshape(40, 60, -1)[:, ::2].transpose(0, 1).reshape(30, -1)
        gpu = ferry.to_device(x[:, ::2].T)
        shared = ferry.empty(gpu.shape, dtype, kind="host")
        ferry.copy(gpu, shared)
        for back in (ferry.to_host(gpu, like=torch), torch.from_dlpack(shared)):
            assert back.dtype == dtype
            assert torch.equal(back.view(torch.uint8), expected)


def test_conversion_rounds_as_torch_does(torch):
    x = torch.from_numpy(random_array(np.random.default_rng(1), 10**6, "f4")).nan_to_num()
    for dtype in (torch.float16, torch.bfloat16):
        result = ferry.to_device(x, dtype=dtype, device=torch.device("cuda:0"))
        assert torch.equal(ferry.to_host(result, like=torch), x.to(dtype))


def test_numpy_arrays_of_any_form_become_tensors(torch):
    x = random_array(np.random.default_rng(1), (30, 20), "i4")
    for form in (x, x[::-1, ::2].T, x[3, 4, ...], x[:0], x.astype(">i4"), x > 0):
        assert_same(ferry.to_host(form, like=torch).numpy(), form.astype(form.dtype.name))


def test_parameters_are_read_and_written_and_autograd_notices(torch):
    weight = torch.nn.Parameter(torch.ones(3))
    loss = (weight * weight).sum()
    ferry.copy(np.full(3, 2, "f4"), weight)
    assert ferry.to_host(weight).tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def small_model(torch, seed):
    torch.manual_seed(seed)
    layers = torch.nn.Linear(64, 32), torch.nn.LayerNorm(32), torch.nn.Linear(32, 1)
    return torch.nn.Sequential(*layers)


def test_a_model_loaded_through_ferry_gives_the_same_outputs(torch, tmp_path):
    reference = require("safetensors.torch")
    trained, x = small_model(torch, 1), torch.randn(8, 64)
    reference.save_file(trained.state_dict(), tmp_path / "theirs")
    ferry.save(tmp_path / "ours", trained.state_dict())
    models = [small_model(torch, 2) for _ in range(3)]
    models[0].load_state_dict(ferry.load(tmp_path / "theirs", device="cpu", like=torch))
    ferry.copy(ferry.open(tmp_path / "theirs"), models[1].state_dict())
    models[2].load_state_dict(reference.load_file(tmp_path / "ours"))
    assert all(torch.equal(model(x), trained(x)) for model in models)


def test_a_data_loaders_batches_arrive_through_prefetch(torch):
    data = torch.utils.data.TensorDataset(torch.randn(100, 8), torch.arange(100))
    loader = torch.utils.data.DataLoader(data, batch_size=16, num_workers=2)
    arrived = ferry.to_host(list(ferry.prefetch(loader)), like=torch)
    assert all(map(torch.equal, map(torch.cat, zip(*arrived, strict=True)), data.tensors))


@pytest.mark.usefixtures("torch")
def test_ferry_never_imports_torch():
    ended = run_python("""
import ferry, sys, numpy as np
next(ferry.prefetch([{"x": np.ones(1), "other": object()}]))
print("torch" in sys.modules)
""")
    assert ended.stdout == "False\n"
