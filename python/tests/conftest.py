import ctypes
import math
import threading
import weakref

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


class LateUpload:
    """Writes its destinations only when it is waited for, so that a missing wait shows."""

    def __init__(self, pairs):
        self.pairs = pairs
        for _, view in pairs:
            ctypes.memset(view.address, 99, math.prod(view.shape) * view.itemsize)

    def wait(self):
        _core.Call(1, None, False).copy(self.pairs)
        self.pairs = []


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    """Where ferry.torch runs a model: on a GPU, or on a CPU that it takes for one."""
    if request.param == "cuda":
        return request.getfixturevalue("cuda_torch").device("cuda", 0)
    torch = require("torch")
    start_copy = require("ferry.torch._devices")._start_copy

    def copy_late(pairs, *args, is_upload):
        return LateUpload(pairs) if is_upload else start_copy(pairs, *args, is_upload=False)

    monkeypatch.setattr("ferry.torch._devices._start_copy", copy_late)
    monkeypatch.setattr("ferry.torch._devices.is_on_gpu", lambda tensor: tensor.ndim > 0)
    return torch.device("cpu")


@pytest.fixture
def other_thread():
    """With a second thread, as under any trainer, ferry.torch counts Python's references too."""
    ended = threading.Event()
    (thread := threading.Thread(target=ended.wait)).start()
    yield
    ended.set()
    thread.join()


@pytest.fixture
def loaded(monkeypatch, other_thread):
    """Counts the bytes that ferry.torch streams, and the most that it has had on the GPU."""
    transfers, streaming = require("ferry.torch._transfers"), require("ferry.torch._streaming")
    devices, acquire = require("ferry.torch._devices"), streaming.Streamer.acquire
    start_upload, download = transfers.start_upload, devices.Download
    compress, synchronize = devices.compress, devices.synchronize
    storages = weakref.WeakKeyDictionary()

    class Counts:
        peak = 0

        def reset(self):
            self.uploaded = self.downloaded = self.late = self.device_waits = 0

    counts = Counts()
    counts.reset()

    def note(flats):
        storages.update({each.untyped_storage(): each.nbytes for each in flats})
        counts.peak = max(counts.peak, sum(storages.values()))

    def counted_upload(entries, **options):
        start_upload(entries, **options)
        counts.uploaded += sum(each.nbytes for each in entries)
        note(entries[0]._arrival[0]._tensors if entries else [])

    def counted_download(flats, after):
        counts.downloaded += sum(each.nbytes for each in flats)
        note(flats)
        return download(flats, after)

    def counted_compress(flats, gpu=None):
        counts.downloaded += sum(each.nbytes for each in flats)
        return compress(flats, gpu)

    def counted_acquire(self, key, entries, taken):
        counts.late += sum(each.nbytes for each in entries if not each.is_loaded())
        acquire(self, key, entries, taken)

    def counted_synchronize(device):
        counts.device_waits += 1
        synchronize(device)

    monkeypatch.setattr(devices, "synchronize", counted_synchronize)
    monkeypatch.setattr(transfers, "start_upload", counted_upload)
    monkeypatch.setattr(devices, "Download", counted_download)
    monkeypatch.setattr(devices, "compress", counted_compress)
    monkeypatch.setattr(streaming.Streamer, "acquire", counted_acquire)
    return counts
