"""Measures programs that know nothing of ferry, alone and under `ferry run` and `ferry trace`.

It needs a GPU and the `ferry` command on the PATH, and takes a file in which to keep the trace.
"""

import ctypes
import json
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np

Times = dict[str, list[float]]
SAMPLES = 3


def random_gibibyte() -> Any:
    return np.random.default_rng(0).integers(-(2**40), 2**40, 2**27)


def timed(times: Times, name: str, work: Callable[[], Any]) -> Any:
    began = time.perf_counter()
    result = work()
    times.setdefault(name, []).append(time.perf_counter() - began)
    return result


def require(right: Any) -> None:
    if not right:
        sys.exit("A copy gave wrong bytes.")


def with_torch(times: Times) -> None:
    import torch

    def upload(source: Any) -> Any:
        arrived = source.to("cuda")
        torch.cuda.synchronize()
        return arrived

    def download(source: Any) -> Any:
        return source.cpu()

    host = torch.from_numpy(random_gibibyte())
    torch.zeros(1, device="cuda")
    for _ in range(1 + SAMPLES):
        gpu = timed(times, "tensor.cuda()", lambda: upload(host))
        require(torch.equal(timed(times, "tensor.cpu()", lambda: download(gpu)), host))  # noqa: B023
    shapes = [(1024, 3072), (1024, 1024), (1024, 4096), (4096, 1024)] * 24
    model = torch.nn.Sequential(*(torch.nn.Linear(*shape) for shape in shapes))
    weights = [(parameter, parameter.data) for parameter in model.parameters()]
    for _ in range(1 + SAMPLES):
        for parameter, on_host in weights:
            parameter.data = on_host
        torch.cuda.empty_cache()
        timed(times, 'model.to("cuda"), 1.2 GB', lambda: upload(model))
    for parameter, on_host in weights:
        require(int(parameter.view(torch.int32).sum()) == int(on_host.view(torch.int32).sum()))


def with_others(times: Times) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import cupy
    import jax

    def upload() -> Any:
        arrived = cupy.asarray(host)
        cupy.cuda.runtime.deviceSynchronize()
        return arrived

    host = random_gibibyte().view(np.int32)
    for _ in range(1 + SAMPLES):
        back = timed(times, "CuPy's get", timed(times, "cupy.asarray", upload).get)
        gpu = timed(times, "jax.device_put", lambda: jax.device_put(host).block_until_ready())
        from_jax = timed(times, "JAX to NumPy", gpu.__array__)
    require(np.array_equal(back, host) and np.array_equal(from_jax, host))


def output_of(*words: str) -> str:
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


def times_of(program: str, *launcher: str) -> Times:
    times: Times = json.loads(output_of(*launcher, sys.executable, __file__, "--as", program))
    return times


def print_speed_ups(alone: Times, helped: Times) -> None:
    for name in alone:
        before, after = (statistics.median(times[name][1:]) for times in (alone, helped))
        print(f"  {name:<28}{before * 1e3:9.1f} ms {after * 1e3:9.1f} ms {before / after:6.2f} x")


def measure_frameworks(trace: pathlib.Path) -> None:
    print("1 GiB, alone and under ferry run (medians)")
    alone, helped = times_of("torch"), times_of("torch", "ferry", "run")
    print_speed_ups(alone, helped)
    print_speed_ups(times_of("others"), times_of("others", "ferry", "run", "--stats"))
    times_of("torch", "ferry", "trace", "--json", str(trace))
    saved = sum(sum(alone[name]) - sum(helped[name]) for name in alone)
    predicted = sum(
        each["saving"]
        for each in json.loads(trace.read_text())["trace"]["findings"]
        if each["id"] == "pageable-copies"
    )
    print(f"The trace predicted a saving of {predicted:.2f} s, and ferry run saved {saved:.2f} s.")


def with_small_copies(times: Times) -> None:
    """Calls the entry that ferry gives out and the driver's own in turns, in one process."""
    driver, libc = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libc.so.6")
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    libc.dlvsym.restype = pointer
    true_dlsym = libc.dlvsym(pointer(libc._handle), b"dlsym", b"GLIBC_2.34")
    look_up = ctypes.CFUNCTYPE(pointer, pointer, ctypes.c_char_p)(true_dlsym)
    entries = {
        "alone": look_up(driver._handle, b"cuMemcpyHtoD_v2"),
        "under ferry run": ctypes.cast(driver.cuMemcpyHtoD_v2, pointer).value,
    }
    require(len(set(entries.values())) == 2)
    context, gpu, pinned = pointer(), pointer(), pointer()
    require(driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0)
    require(driver.cuCtxSetCurrent(context) == 0)
    require(driver.cuMemAlloc_v2(ctypes.byref(gpu), size(2**20)) == 0)
    require(driver.cuMemAllocHost_v2(ctypes.byref(pinned), size(2**20)) == 0)
    ctypes.memmove(pinned, os.urandom(2**20), 2**20)
    works = {"4 KiB pageable": (os.urandom(4096), 4096), "1 MiB pinned": (pinned, 2**20)}
    for work, (source, nbytes) in works.items():
        for way, entry in list(entries.items()) * 100:
            upload = ctypes.CFUNCTYPE(ctypes.c_int, pointer, pointer, size)(entry)
            began = time.perf_counter()
            require(not any(upload(gpu, source, nbytes) for _ in range(100)))
            times.setdefault(f"{work}, {way}", []).append((time.perf_counter() - began) / 100)


def main() -> None:
    if sys.argv[1:2] == ["--as"]:
        times: Times = {}
        programs = {"torch": with_torch, "others": with_others, "small": with_small_copies}
        programs[sys.argv[2]](times)
        print(json.dumps(times))
        return
    for name, samples in times_of("small", "ferry", "run").items():
        print(f"{name}: {statistics.median(samples) * 1e6:.2f} us a call")
    with tempfile.TemporaryDirectory() as folder:
        measure_frameworks(pathlib.Path(sys.argv[1] if sys.argv[1:] else f"{folder}/trace.json"))


if __name__ == "__main__":
    main()
