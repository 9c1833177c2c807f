"""Measures ferry's array copies beside PyTorch's and CuPy's, on a GPU."""

import time
from collections.abc import Callable, Iterable
from typing import Any

import cupy
import numpy as np
import numpy.typing as npt
import torch
from measure import GIB, Case, finished, race, report_extra_memory, start

import ferry

Floats = npt.NDArray[np.float32]


def uploads(sources: list[Floats], ways: dict[str, Callable[[Floats], Any]]) -> dict[str, Case]:
    """The sources take turns, so that none is in a cache."""
    expected = [torch.from_numpy(source).cuda() for source in sources]

    def case(way: Callable[[Floats], Any]) -> Case:
        return Case(
            lambda n: way(sources[n % len(sources)]),
            lambda n, result: torch.equal(torch.from_dlpack(result), expected[n % len(sources)]),
        )

    return {name: case(way) for name, way in ways.items()}


def measure_uploads(data: Floats) -> None:
    ways: dict[str, Callable[[Floats], Any]] = {
        "tensor.cuda()": lambda x: torch.from_numpy(x).cuda(),
        "cupy.asarray": lambda x: finished(cupy.asarray(x)),
        "ferry": ferry.to_device,
        "ferry like=torch": lambda x: ferry.to_device(x, like=torch),
    }
    pinning = {"pin_memory().cuda()": lambda x: torch.from_numpy(x).pin_memory().cuda()}
    race("1 GiB up", GIB, uploads(np.split(data, 2), pinning | ways), 7)
    halves = [half[:, ::2] for half in np.split(data, 2)]
    race("x[:, ::2] of 1 GiB up", GIB // 2, uploads(halves, ways), 3)
    race("4 KiB up, cache-hot", 4096, uploads([data[0, :1024]], ways), 2000, 10)


def measure_downloads(data: Floats) -> None:
    expected = data[: len(data) // 2]
    tensor = torch.from_numpy(expected).cuda()
    ways: dict[str, Callable[[int], Any]] = {
        "tensor.cpu()": lambda _: tensor.cpu(),
        "cupy get": lambda _: cupy.asarray(tensor).get(),
        "ferry": lambda _: ferry.to_host(tensor),
        "ferry like=torch": lambda _: ferry.to_host(tensor, like=torch),
    }
    cases = {
        name: Case(way, lambda _, result: np.array_equal(np.asarray(result), expected))
        for name, way in ways.items()
    }
    race("1 GiB down, into a new array", GIB, cases, 3)


def measure_small_items(data: Floats) -> None:
    table = data.reshape(-1, 32)
    index = np.random.default_rng(1).integers(0, len(table), 1_000_000)
    expected = torch.from_numpy(table[index]).cuda()
    rows = torch.empty_like(expected)
    ways: dict[str, Callable[[int], Any]] = {
        "NumPy, then copy_": lambda _: finished(rows.copy_(torch.from_numpy(table[index]))),
        "np.take, then copy_": lambda _: finished(
            rows.copy_(torch.from_numpy(table.take(index, 0)))
        ),
        "ferry": lambda _: ferry.copy(table, rows, src_index=index),
    }
    cases = {
        name: Case(way, lambda _, __: torch.equal(rows, expected), rows.zero_)
        for name, way in ways.items()
    }
    race("A million rows of 128 B by src_index", expected.nbytes, cases, 5)

    tensors = [torch.from_numpy(row[:256].copy()) for row in data[:2000]]
    stacked = torch.stack(tensors).cuda()
    ways = {
        "a loop of .cuda()": lambda _: [each.cuda() for each in tensors],
        "ferry": lambda _: ferry.to_device(tensors),
        "ferry like=torch": lambda _: ferry.to_device(tensors, like=torch),
    }

    def arrived(_: int, results: list[Any]) -> bool:
        return bool(torch.equal(torch.stack(list(map(torch.from_dlpack, results))), stacked))

    cases = {name: Case(way, arrived) for name, way in ways.items()}
    race("2,000 tensors of 1 KiB as one list", stacked.nbytes, cases, 15)


def measure_prefetch(data: Floats) -> None:
    batches = np.split(data, 8) * 6
    resident = [torch.from_numpy(batch).cuda() for batch in batches[:8]] * 6
    weights = torch.randn(4096, 4096, device="cuda")
    products = 1

    def loop(loader: Iterable[Any]) -> Any:
        total = torch.zeros((), device="cuda", dtype=torch.float64)
        for batch in loader:
            for _ in range(products):
                total += (batch.view(-1, 4096)[:2048] @ weights).sum()
            total += batch.sum()
        return total.item()

    for _ in range(3):
        began = time.perf_counter()
        loop(resident[:8])
        products = max(1, round(products * 8 * 0.020 / (time.perf_counter() - began)))
    expected = loop(resident)
    ways: dict[str, Callable[[int], Any]] = {
        "already on the GPU": lambda _: loop(resident),
        "ferry.prefetch": lambda _: loop(ferry.prefetch(batches, like=torch)),
    }
    cases = {name: Case(way, lambda _, total: total == expected) for name, way in ways.items()}
    race(f"{len(batches)} steps of 20 ms on 256 MiB", len(batches) * GIB // 4, cases, 2)


def main() -> None:
    start()
    data = torch.rand(32768, 16384, device="cuda").cpu().numpy().copy()
    measure_uploads(data)
    measure_downloads(data)
    measure_small_items(data)
    measure_prefetch(data)
    report_extra_memory(
        "2 GiB transposed, up and down", lambda: ferry.copy(ferry.to_device(data.T), data.T)
    )


if __name__ == "__main__":
    main()
