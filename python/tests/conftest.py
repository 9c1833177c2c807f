import pytest
from support import require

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
