"""Measures what `ferry trace` costs a PyTorch training loop. It needs a GPU, and `ferry` on PATH.

The loop is bound by one CPU, whose speed drifts and differs from process to process. So several
processes of each kind stay alive, and take turns.
"""

import contextlib
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

LAUNCHERS: dict[str, list[str]] = {"alone": [], "under ferry trace": ["ferry", "trace"]}
PROCESSES = 3
WARM_UPS = 2
SAMPLES = 15


def train_on_request() -> None:
    """Answers each line of input with the seconds that 8 steps took."""
    import torch

    layer = torch.nn.TransformerEncoderLayer(512, 8, batch_first=True, device="cuda")
    model = torch.nn.TransformerEncoder(layer, 4)
    optimiser = torch.optim.AdamW(model.parameters())
    batches = torch.randn(8, 32, 128, 512)

    def train_step(batch: Any) -> None:
        on_gpu = batch.cuda()
        optimiser.zero_grad()
        loss = (model(on_gpu) - on_gpu).square().mean()
        loss.backward()
        optimiser.step()
        loss.item()

    for _ in sys.stdin:
        began = time.perf_counter()
        for batch in batches:
            train_step(batch)
        print(time.perf_counter() - began, flush=True)


@contextlib.contextmanager
def trainer(launcher: list[str]) -> Iterator[Callable[[], float]]:
    """Starts a process, and yields the function that takes a sample from it."""
    words = [*launcher, sys.executable, __file__, "--train"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as child:

        def sample() -> float:
            assert child.stdin
            assert child.stdout
            child.stdin.write(b"\n")
            return float(child.stdout.readline() or sys.exit("A training process ended early."))

        yield sample


def main() -> None:
    if sys.argv[1:] == ["--train"]:
        train_on_request()
        return
    names = list(LAUNCHERS) * PROCESSES
    with contextlib.ExitStack() as stack:
        samplers = [stack.enter_context(trainer(LAUNCHERS[name])) for name in names]
        turns = [[sample() for sample in samplers] for _ in range(WARM_UPS + SAMPLES)]
    medians: dict[str, list[float]] = {name: [] for name in LAUNCHERS}
    for index, name in enumerate(names):
        medians[name].append(statistics.median(turn[index] for turn in turns[WARM_UPS:]))
    print("8 training steps, the median of each process")
    for name, each in medians.items():
        print(f"  {name:<20}" + "".join(f"{seconds * 1e3:9.1f} ms" for seconds in each))
    alone, traced = map(statistics.median, medians.values())
    print(f"Tracing costs {traced / alone - 1:.0%}.")


if __name__ == "__main__":
    main()
