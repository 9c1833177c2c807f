import contextlib
import gc
import importlib
import itertools
import linecache
import os
import subprocess
import sys
import traceback

import ml_dtypes
import numpy as np
import pytest

import ferry
from ferry import _core

NUMPY_TYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]
ADDED_TYPES = [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
TEST_ALL = os.environ.get("FERRY_TEST_ALL") == "1"
GPU_ONLY = ("cupy", "jax", "numba")


def require(name):
    """Imports a module. Without it the test is skipped, or with FERRY_TEST_ALL=1 fails."""
    if TEST_ALL and name.partition(".")[0] not in GPU_ONLY:
        return importlib.import_module(name)
    return pytest.importorskip(name)


def kinds():
    managed = _core.is_simulated() or os.environ.get("FERRY_TEST_MANAGED") == "1"
    return ["device", "pinned", "host"] + (["managed"] if managed else [])


def baseline_stats():
    """ferry's memory once earlier tests' garbage is gone, which Python might free at any moment."""
    gc.collect()
    ferry.trim()
    return ferry.stats()


def random_array(random, shape, dtype):
    """Every bit pattern, NaNs included."""
    dtype = np.dtype(dtype)
    count = int(np.prod(shape)) * dtype.itemsize
    values = random.integers(0, 2 if dtype.kind == "b" else 256, count, dtype=np.uint8)
    return values.view(dtype).reshape(shape)


def random_key(random, shape):
    key = []
    for extent in shape:
        low, high = sorted(random.integers(0, extent + 1, 2).tolist())
        choices = [slice(None), slice(low, high), slice(None, None, -1), slice(low, None, 3)]
        key.append(choices[random.integers(4)])
    if shape and shape[0] and random.integers(4) == 0:
        key[0] = -1
    return (*key, ...)


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    identical = actual.tobytes() == expected.tobytes()
    assert identical


def run_python(program):
    return subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=120, check=False
    )


def torchrun(ranks, script, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--standalone", "--local-addr=127.0.0.1", script, *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ended = subprocess.run(command, capture_output=True, text=True, timeout=300, env=environment)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def assert_same_state(actual, expected):
    """Equal classes, keys in order, and bits. Arrays and tensors are compared as NumPy's."""
    if isinstance(expected, dict):
        assert (type(actual), list(actual)) == (type(expected), list(expected))
        for key, member in expected.items():
            assert_same_state(actual[key], member)
    elif isinstance(expected, list | tuple):
        assert type(actual) is type(expected)
        for mine, theirs in zip(actual, expected, strict=True):
            assert_same_state(mine, theirs)
    elif hasattr(expected, "data_ptr"):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        raw = sys.modules["torch"].uint8
        bits = [each.detach().cpu().flatten().contiguous().view(raw) for each in (actual, expected)]
        assert_same(bits[0].numpy(), bits[1].numpy())
    elif isinstance(expected, np.ndarray):
        assert_same(actual, expected)
    else:
        assert (type(actual), repr(actual)) == (type(expected), repr(expected))


@contextlib.contextmanager
def interrupted_at(line):
    """Presses Ctrl-C when ferry.torch has run this many lines, if the block gets that far."""
    lines = itertools.count()

    def trace(frame, event, _):
        path = frame.f_code.co_filename
        # The search changes nothing, and runs lines for every object of the program.
        if "ferry/torch/" not in path or path.endswith(("_search.py", "_compat.py")):
            return None
        if event == "line" and next(lines) >= line:
            # Python itself raises no KeyboardInterrupt between a `with` block and its exit.
            is_exit = "with " in linecache.getline(path, frame.f_lineno)
            if not is_exit and not is_finalizing(frame):
                raise KeyboardInterrupt
        return trace

    def is_finalizing(frame):
        return any(each.f_code.co_name == "__del__" for each, _ in traceback.walk_stack(frame))

    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield
    finally:
        sys.settrace(None)
