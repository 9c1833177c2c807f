import pytest

from ferry import _core


def pytest_sessionstart(session):
    if _core.device_count() == 0:
        pytest.exit("There is no GPU; FERRY_BACKEND=host runs the tests without one.", 77)


def framework(name):
    if _core.is_simulated():
        pytest.skip("frameworks cannot use the host back end's devices")
    return pytest.importorskip(name)


@pytest.fixture
def torch():
    return framework("torch")


@pytest.fixture
def cupy():
    return framework("cupy")


@pytest.fixture
def jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return framework("jax")


@pytest.fixture
def numba_cuda():
    return framework("numba.cuda")
