import importlib
import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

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
