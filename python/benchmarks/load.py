"""Measures ferry on a busy machine, beside a large copy, and at 32 GiB. It needs a GPU."""

import concurrent.futures
import ctypes
import multiprocessing
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import ferry

MIB = 2**20
# A prime, so that a piece in the wrong place shows.
PERIOD = 1_048_573


class Buffers:
    """Random bytes on the host, and room for them on the GPU."""

    def __init__(self, nbytes: int) -> None:
        self.pattern = np.random.default_rng(0).integers(0, 2**63, PERIOD)
        shape = (-(-nbytes // self.pattern.nbytes), PERIOD)
        self.host = np.empty(shape, self.pattern.dtype)
        ferry.copy(np.broadcast_to(self.pattern, shape), self.host)
        self.gpu = ferry.empty(shape, self.host.dtype)
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._addresses = [
            ctypes.c_void_p(at) for at in (self.gpu._view.address, self.host.ctypes.data)
        ]

    def by_ferry(self, up: bool) -> None:
        ferry.copy(*((self.host, self.gpu) if up else (self.gpu, self.host)))

    def by_driver(self, up: bool) -> None:
        """What `cudaMemcpy` calls."""
        dst, src = self._addresses if up else reversed(self._addresses)
        size = ctypes.c_size_t(self.host.nbytes)
        if self._driver.cuMemcpy(dst, src, size) or self._driver.cuStreamSynchronize(None):
            sys.exit("The driver's copy failed.")

    def verify(self) -> None:
        """That the GPU has the pattern, and that a download brings it back."""
        ferry.copy(np.broadcast_to(np.zeros_like(self.pattern), self.host.shape), self.host)
        self.by_ferry(up=False)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            if not all(pool.map(lambda row: np.array_equal(row, self.pattern), self.host)):
                sys.exit("A copy gave wrong bytes.")


def rate_of(copy: Callable[[bool], None], up: bool, nbytes: int, seconds: float) -> float:
    began, copies = time.perf_counter(), 0
    while copies == 0 or time.perf_counter() - began < seconds:
        copy(up)
        copies += 1
    return copies * nbytes / (time.perf_counter() - began) / 1e9


def race(start: Callable[[], object]) -> list[float]:
    buffers = Buffers(256 * MIB)
    buffers.by_ferry(up=True)
    rates = []
    for up in (True, False):
        for copy in (buffers.by_driver, buffers.by_ferry):
            start()
            rates.append(rate_of(copy, up, buffers.host.nbytes, 0.8))
    buffers.verify()
    return rates


def print_race(title: str, rates: Any) -> None:
    for way, (theirs, ours) in zip(["up", "down"], np.reshape(rates, (2, 2)), strict=True):
        print(f"{title}, {way}: {ours:.1f} GB/s, {ours / theirs:.2f} x the driver's {theirs:.1f}")


def measure_busy_cpus() -> None:
    spin = [sys.executable, "-S", "-c", "while True: pass"]
    hogs: list[subprocess.Popen[bytes]] = []

    def take_every_cpu() -> None:
        hogs.extend(subprocess.Popen(spin) for _ in range(len(os.sched_getaffinity(0)) - len(hogs)))

    try:
        print_race("With every CPU taken", race(take_every_cpu))
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()


def measure_processes(count: int) -> None:
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, spawn.Pool(count) as pool:
        rates = pool.map(race, [manager.Barrier(count).wait] * count, chunksize=1)
    print_race(f"{count} processes in all", np.sum(rates, axis=0))


def measure_small_beside_large() -> None:
    large = Buffers(8192 * MIB)
    large.by_ferry(up=True)
    small = np.random.default_rng(1).integers(0, 256, 1024, np.uint8)
    on_gpu, back = ferry.to_device(small), np.empty_like(small)
    for up in (True, False):
        busy = threading.Thread(target=rate_of, args=(large.by_ferry, up, 0, 0.8))
        busy.start()
        waits = []
        while busy.is_alive():
            for ends in [(small, on_gpu), (on_gpu, back)]:
                began = time.perf_counter()
                ferry.copy(*ends)
                waits.append(time.perf_counter() - began)
            time.sleep(0.0003)
        if not np.array_equal(back, small):
            sys.exit("A small copy gave wrong bytes.")
        print(
            f"1 KiB beside 8 GiB {'up' if up else 'down'}: {np.percentile(waits, 99) * 1e3:.2f} ms "
            f"at the 99th percentile of {len(waits)}"
        )
    large.verify()


def resident_mebibytes() -> float:
    with open("/proc/self/statm") as status:
        return int(status.read().split()[1]) * 4096 / MIB


def measure_size(gibibytes: int) -> None:
    buffers = Buffers(gibibytes * 1024 * MIB)
    ferry.trim()
    before = resident_mebibytes()
    buffers.by_ferry(up=True)
    up, down = (rate_of(buffers.by_ferry, way, buffers.host.nbytes, 0.3) for way in (True, False))
    extra = resident_mebibytes() - before
    buffers.verify()
    print(f"{gibibytes} GiB: {up:.1f} GB/s up, {down:.1f} GB/s down, {extra:.0f} MiB more memory")


def main() -> None:
    if ferry._core.device_count() == 0 or ferry._core.is_simulated():
        sys.exit("These benchmarks need a GPU.")
    measure_busy_cpus()
    measure_processes(8)
    measure_small_beside_large()
    measure_size(1)
    measure_size(32)


if __name__ == "__main__":
    main()
