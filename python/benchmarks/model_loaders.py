"""Measures loading a cached 4 GiB model beside instanttensor, warm and on a process's first call.

Usage: model_loaders.py [FOLDER]. It needs a GPU, and `pip install instanttensor`.
"""

import concurrent.futures
import multiprocessing
import os
import pathlib
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import instanttensor
import torch
from files import Model, equal, make_model
from measure import GIB, Case, finished, pinned_upload, race, start

import ferry

LAYERS = 128
FIRST_CALLS = 3


def by_instanttensor(path: pathlib.Path) -> Any:
    os.environ["INSTANTTENSOR_CACHE_BUFFER"] = "1"
    backend = instanttensor.Backend.MMAP
    with instanttensor.safe_open(str(path), framework="pt", device=0, backend=backend) as file:
        return finished(dict(file.tensors()))


def by_ferry(path: pathlib.Path) -> Any:
    return ferry.load(path, like=torch)


LOADERS: dict[str, Callable[[pathlib.Path], Model]] = {
    "instanttensor": by_instanttensor,
    "ferry like=torch": by_ferry,
}


def seeded_model() -> Model:
    torch.manual_seed(0)
    return make_model(LAYERS)


def time_first_call(name: str, path: pathlib.Path) -> float:
    """Runs in a new process. Starting CUDA is left out, since every loader needs it."""
    finished(torch.zeros(1, device="cuda"))
    began = time.perf_counter()
    loaded = LOADERS[name](path)
    taken = time.perf_counter() - began
    if not equal(loaded, seeded_model()):
        raise RuntimeError(f"{name} gave wrong bytes")
    return taken


def measure_first_calls(path: pathlib.Path) -> None:
    spawn = multiprocessing.get_context("spawn")
    times: dict[str, list[float]] = {name: [] for name in LOADERS}
    for _ in range(FIRST_CALLS):
        for name, taken in times.items():
            with concurrent.futures.ProcessPoolExecutor(1, spawn) as process:
                taken.append(process.submit(time_first_call, name, path).result())
    print("\nThe first call of a process")
    for name, taken in times.items():
        print(f"  {name:<24}{statistics.median(taken) * 1e3:10.1f} ms")


def measure_warm(model: Model, path: pathlib.Path) -> None:
    def case_of(load: Callable[[pathlib.Path], Model]) -> Case:
        return Case(lambda _: load(path), lambda _, loaded: equal(loaded, model))

    cases = {name: case_of(load) for name, load in LOADERS.items()}
    race("Loading a cached 4 GiB, warm", 4 * GIB, {"pinned": pinned_upload(4 * GIB)} | cases, 7)


def main() -> None:
    start()
    model = seeded_model()
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else ".") as folder:
        path = pathlib.Path(folder, "model.safetensors")
        ferry.save(path, model)
        measure_warm(model, path)
        measure_first_calls(path)


if __name__ == "__main__":
    main()
