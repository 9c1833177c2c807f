"""Measures ferry's loads and saves beside their peers, on a GPU. It takes a folder to write in."""

import os
import pathlib
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from measure import GIB, Case, finished, pinned_upload, race, report_extra_memory, start

import ferry

Model = dict[str, Any]


def make_model(layers: int = 64) -> Model:
    """Matrices of 32 MiB, each with a small vector, as a transformer has."""
    shapes = {"weight": (4096, 4096), "bias": (4096,)}
    return {
        f"{layer}.{name}": torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        for layer in range(layers)
        for name, shape in shapes.items()
    }


def equal(loaded: Model, expected: Model) -> bool:
    return loaded.keys() == expected.keys() and all(
        torch.equal(torch.from_dlpack(loaded[name]), expected[name]) for name in expected
    )


def measure_saves(model: Model, path: pathlib.Path) -> None:
    def save_and_sync(_: int) -> None:
        safetensors.torch.save_file(model, path)
        with path.open("rb") as file:
            os.fsync(file.fileno())

    def is_saved(_: int, result: None) -> bool:
        return equal(safetensors.torch.load_file(path, "cuda"), model)

    def remove() -> None:
        path.unlink(missing_ok=True)
        os.sync()

    cases = {
        "save_file and sync": Case(save_and_sync, is_saved, remove),
        "ferry": Case(lambda _: ferry.save(path, model), is_saved, remove),
    }
    race("Saving 2 GiB from the GPU", 2 * GIB, cases, 2)


def measure_loads(model: Model, path: pathlib.Path) -> None:
    ways: dict[str, Callable[[int], Model]] = {
        "load_file": lambda _: finished(safetensors.torch.load_file(path, "cuda")),
        "ferry": lambda _: ferry.load(path),
        "ferry like=torch": lambda _: ferry.load(path, like=torch),
    }
    cases = {name: Case(way, lambda _, loaded: equal(loaded, model)) for name, way in ways.items()}
    race("Loading a cached 2 GiB", 2 * GIB, {"pinned": pinned_upload(2 * GIB)} | cases, 5)


def measure_archives(model: Model, folder: pathlib.Path) -> None:
    pt, npz = folder / "model.pt", folder / "model.npz"
    torch.save(model, pt)
    # NumPy has no bfloat16, so its file holds the same bits as integers.
    bits = {name: tensor.view(torch.int16) for name, tensor in model.items()}
    np.savez(npz, **{name: tensor.cpu().numpy() for name, tensor in bits.items()})
    os.sync()

    def by_torch(mmap: bool) -> Any:
        return finished(torch.load(pt, map_location="cuda", weights_only=True, mmap=mmap))

    def by_numpy(_: int) -> Any:
        with np.load(npz) as file:
            return finished({name: torch.from_numpy(file[name]).cuda() for name in file})

    def is_model(_: int, loaded: Model) -> bool:
        return equal(loaded, model)

    def is_bits(_: int, loaded: Model) -> bool:
        return equal(loaded, bits)

    link = {"pinned": pinned_upload(2 * GIB)}
    cases = {
        "torch.load": Case(lambda _: by_torch(mmap=False), is_model),
        "torch.load mmap": Case(lambda _: by_torch(mmap=True), is_model),
        "ferry like=torch": Case(lambda _: ferry.load(pt, like=torch), is_model),
    }
    race("Loading a cached .pt of 2 GiB", 2 * GIB, link | cases, 5)
    cases = {
        "np.load and upload": Case(by_numpy, is_bits),
        "ferry like=torch": Case(lambda _: ferry.load(npz, like=torch), is_bits),
    }
    race("Loading a cached, stored .npz of 2 GiB", 2 * GIB, link | cases, 5)


def measure_slices(model: Model, path: pathlib.Path, axis: str) -> None:
    part = slice(1024, 1536)
    keys = {
        name: (slice(None), part) if axis == "columns" and tensor.ndim == 2 else part
        for name, tensor in model.items()
    }

    def theirs(_: int) -> Any:
        with safetensors.safe_open(path, "pt") as file:
            return finished({name: file.get_slice(name)[key].cuda() for name, key in keys.items()})

    def ours(_: int) -> Any:
        with ferry.open(path) as file:
            return ferry.to_device(
                {name: file[name][key] for name, key in keys.items()}, like=torch
            )

    expected = {name: model[name][key] for name, key in keys.items()}
    ways = {"get_slice and upload": theirs, "ferry": ours}
    cases = {name: Case(way, lambda _, got: equal(got, expected)) for name, way in ways.items()}
    race(f"One eighth of every tensor, by {axis}", GIB // 4, cases, 7)


def main() -> None:
    start()
    model = make_model()
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else ".") as folder:
        path = pathlib.Path(folder, "model.safetensors")
        measure_saves(model, path)
        measure_loads(model, path)
        measure_archives(model, path.parent)
        measure_slices(model, path, "rows")
        measure_slices(model, path, "columns")
        report_extra_memory("loading and saving 2 GiB", lambda: ferry.save(path, ferry.load(path)))


if __name__ == "__main__":
    main()
