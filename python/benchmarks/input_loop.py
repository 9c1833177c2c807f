"""Measures Prefetcher beside `pin_memory` with `non_blocking`, and beside `prefetch`, on a GPU.

Usage: input_loop.py. It needs `pip install torchvision`, and 6 GB of /dev/shm for the workers.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torchvision
from measure import Case, race, start

import ferry

DEVICE = "cuda"


class Samples:
    """Repeats a few labelled samples, so that the loop waits for no decoding."""

    def __init__(self, count: int, shape: tuple[int, ...]) -> None:
        self._count = count
        self._values = torch.randn(64, *shape)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self._values[index % 64], index % 10


def measure(title: str, model: Any, samples: Samples, batch_size: int, workers: int) -> None:
    optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), lr=1e-4)
    label_sum = sum(index % 10 for index in range(len(samples)))

    def loader(pin_memory: bool) -> Any:
        options = {"num_workers": workers, "persistent_workers": workers > 0}
        made = torch.utils.data.DataLoader(samples, batch_size, pin_memory=pin_memory, **options)
        # This forks the workers now, and not from another loader's thread.
        iter(made)
        return made

    def epoch(batches: Iterable[Any]) -> int:
        seen = torch.zeros((), dtype=torch.int64, device=DEVICE)
        for inputs, labels in batches:
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = torch.nn.functional.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            seen += labels.sum()
        return int(seen)

    plain, pinned = loader(False), loader(True)
    prefetcher = ferry.Prefetcher(plain, like=torch)
    ways: dict[str, Callable[[int], int]] = {
        "pin_memory": lambda _: epoch(
            [each.to(DEVICE, non_blocking=True) for each in batch] for batch in pinned
        ),
        "ferry.prefetch": lambda _: epoch(ferry.prefetch(plain, like=torch)),
        "ferry.Prefetcher": lambda _: epoch(prefetcher),
    }
    cases = {name: Case(way, lambda _, seen: seen == label_sum) for name, way in ways.items()}
    race(title, len(samples) * samples[0][0].nbytes, cases, 3)


def main() -> None:
    start()
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10)
    for workers in 0, 2:
        title = f"400 tiny steps with {workers} workers"
        measure(title, torch.nn.Sequential(*layers), Samples(400 * 32, (64,)), 32, workers)
    images = Samples(40 * 128, (3, 224, 224))
    model = torchvision.models.resnet50().to(memory_format=torch.channels_last)
    measure("ResNet-50, 40 steps with 8 workers", model, images, 128, 8)


if __name__ == "__main__":
    main()
