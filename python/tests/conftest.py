import pytest
from support import require

import ferry
from ferry import _core


def pytest_sessionstart(session):
    if _core.device_count() == 0:
        pytest.exit("There is no GPU; FERRY_BACKEND=host runs the tests without one.", 77)


def on_gpu(name):
    if _core.is_simulated():
        pytest.skip("frameworks cannot use the host back end's devices")
    return require(name)


@pytest.fixture
def torch():
    """PyTorch, for tests that keep its tensors on the CPU."""
    return require("torch")


@pytest.fixture
def cuda_torch():
    """PyTorch, for tests that need a real GPU."""
    torch = on_gpu("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch is built for the CPU alone")
    return torch


@pytest.fixture
def cupy():
    return on_gpu("cupy")


@pytest.fixture
def jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return on_gpu("jax")


@pytest.fixture
def numba_cuda():
    return on_gpu("numba.cuda")


class LateUpload:
    """Writes its destinations only when it is waited for, so that a missing wait shows."""

    def __init__(self, sources, tensors):
        self.pair = sources, tensors
        for tensor in tensors:
            tensor.fill_(99)

    def wait(self):
        if self.pair:
            ferry.copy(*self.pair)
        self.pair = None


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    """Where ferry.torch runs a model: on a GPU, or on a CPU that it takes for one."""
    if request.param == "cuda":
        return request.getfixturevalue("cuda_torch").device("cuda", 0)
    torch = require("torch")
    copy_async = ferry.copy_async

    def copy_late(src, dst, stream):
        return LateUpload(src, dst) if isinstance(src, list) else copy_async(src, dst)

    monkeypatch.setattr(ferry, "copy_async", copy_late)
    monkeypatch.setattr("ferry.torch._devices.is_on_gpu", lambda tensor: tensor.ndim > 0)
    return torch.device("cpu")
