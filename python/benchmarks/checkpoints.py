"""Measures checkpoints of a model and its Adam state beside PyTorch's, on a GPU.

Usage: checkpoints.py save|load [FOLDER]. The folder needs room for 13 GB.
"""

import dataclasses
import os
import pathlib
import shutil
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from measure import Case, finished, pinned_upload, race, start
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
from torch.utils._pytree import tree_leaves, tree_map_only

import ferry
import ferry.torch

DEVICE = "cuda"
WIDTH = 2048
TIMED_SAVES = 2

State = dict[str, Any]


class Training:
    """A transformer of 352 million parameters, whose state takes 4.2 GB."""

    def __init__(self) -> None:
        options = {"batch_first": True, "norm_first": True, "device": DEVICE}
        layers = [
            torch.nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH, **options) for _ in range(7)
        ]
        self._model = torch.nn.Sequential(*layers)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=1e-5)
        self._batch = torch.randn(8, WIDTH // 4, WIDTH, device=DEVICE)
        for _ in range(3):
            self.step()

    def step(self) -> None:
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = self._model(self._batch).square().mean()
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        torch.cuda.synchronize()

    def seconds_per_step(self, steps: int = 20) -> float:
        """A median, since the error of a mean would count once for each step during a save."""
        return statistics.median(timeit.repeat(self.step, number=1, repeat=steps))

    def state(self) -> State:
        return {"model": self._model.state_dict(), "optimizer": self._optimizer.state_dict()}


def tensors_of(state: State) -> list[Any]:
    return [each for each in tree_leaves(state) if isinstance(each, torch.Tensor)]


def mapped(function: Callable[[Any], Any], state: State) -> Any:
    return tree_map_only(torch.Tensor, function, state)


def equal(state: State, expected: State) -> bool:
    pairs = zip(tensors_of(state), tensors_of(expected), strict=True)
    return all(torch.equal(mine, theirs) for mine, theirs in pairs)


@dataclasses.dataclass
class Saver:
    """`begin` returns a future. `restore` reads what was saved into a state."""

    begin: Callable[[State], Any]
    wait: Callable[[Any], object]
    restore: Callable[[State], object]


def savers_in(folder: pathlib.Path) -> dict[str, Saver]:
    def by_pytorch(writer: Any, **options: Any) -> Saver:
        return Saver(
            lambda state: dcp.async_save(state, storage_writer=writer, **options),
            lambda future: future.result(),
            lambda state: dcp.load(state, checkpoint_id=folder),
        )

    # Staging that ends before the call returns lets training change the tensors, as ferry's does.
    shared = StagingOptions(
        use_pinned_memory=DEVICE == "cuda",
        use_shared_memory=True,
        use_async_staging=False,
        use_non_blocking_copy=DEVICE == "cuda",
    )
    stager = DefaultStager(shared)
    # PyTorch 2.11 drops the stager's memory after each save, and then fails in the next.
    stager._state_dict_stager.close = lambda: None
    return {
        "async_save": by_pytorch(dcp.FileSystemWriter(folder)),
        "async_save, pinned": by_pytorch(
            dcp.FileSystemWriter(folder, cache_staged_state_dict=DEVICE == "cuda")
        ),
        "async_save, process": by_pytorch(
            dcp.FileSystemWriter(folder),
            async_stager=stager,
            async_checkpointer_type=AsyncCheckpointerType.PROCESS,
        ),
        "ferry": Saver(
            lambda state: ferry.save_async(folder / "state", state),
            lambda saving: saving.wait(),
            lambda state: ferry.load(folder / "state", into=state),
        ),
    }


def time_one_save(training: Training, saver: Saver) -> tuple[float, float, float]:
    """The seconds of the stall, those that training lost in all, and those until it was on disk."""
    usual = training.seconds_per_step()
    state = training.state()
    began = time.perf_counter()
    future = saver.begin(state)
    torch.cuda.synchronize()
    stall, steps = time.perf_counter() - began, 0
    while not future.done():
        training.step()
        steps += 1
    saver.wait(future)
    taken = time.perf_counter() - began
    return stall, taken - steps * usual, taken


def measure_saves(training: Training, folder: pathlib.Path) -> None:
    gigabytes = sum(each.nbytes for each in tensors_of(training.state())) / 1e9
    print(f"\nSaving {gigabytes:.2f} GB while training, after a first save")
    costs: dict[str, float] = {}
    for name, saver in savers_in(folder).items():
        samples = []
        for sample in range(1 + TIMED_SAVES):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            os.sync()
            if sample == 0:
                saver.wait(saver.begin(training.state()))
            else:
                samples.append(time_one_save(training, saver))
        verify(training, saver, name)
        stall, costs[name], taken = map(statistics.median, zip(*samples, strict=True))
        print(
            f"  {name:<22}stall {stall * 1e3:7.1f} ms ({stall * 1e3 / gigabytes:6.1f} ms/GB), "
            f"training time lost {costs[name] * 1e3:7.1f} ms, on disk after {taken:5.2f} s",
            flush=True,
        )
    ours = costs.pop("ferry")
    for name, cost in costs.items():
        print(f"  ferry loses {ours / cost:.3f} of the time that {name} does")


def verify(training: Training, saver: Saver, name: str) -> None:
    """That a save holds the state at its call, though training went on."""
    expected = mapped(torch.clone, training.state())
    future = saver.begin(training.state())
    training.step()
    saver.wait(future)
    restored = mapped(torch.zeros_like, expected)
    saver.restore(restored)
    if not equal(restored, expected):
        sys.exit(f"{name} saved wrong bytes")


def measure_loads(training: Training, folder: pathlib.Path) -> None:
    expected = training.state()
    state = mapped(torch.zeros_like, expected)
    nbytes = sum(each.nbytes for each in tensors_of(state))
    folder.mkdir()
    ferry.save(folder / "state", expected)
    dcp.save(expected, storage_writer=ferry.torch.StorageWriter(folder / "ours"))
    dcp.save(expected, storage_writer=dcp.FileSystemWriter(folder / "theirs"))

    def restoring(load: Callable[[], object]) -> Case:
        return Case(
            lambda _: finished(load()),
            lambda _, result: equal(state, expected),
            lambda: [each.zero_() for each in tensors_of(state)],
        )

    cases = {
        "pinned": pinned_upload(nbytes),
        "ferry load(into=)": restoring(lambda: ferry.load(folder / "state", into=state)),
    }
    race(f"Restoring a cached {nbytes / 1e9:.2f} GB in place", nbytes, cases, 5)
    theirs, ours = (
        dcp.FileSystemReader(folder / "theirs"),
        ferry.torch.StorageReader(folder / "ours"),
    )
    cases = {
        "FileSystemReader": restoring(lambda: dcp.load(state, storage_reader=theirs)),
        "ferry StorageReader": restoring(lambda: dcp.load(state, storage_reader=ours)),
    }
    race("The same from a cached distributed checkpoint, on one rank", nbytes, cases, 3)


def main() -> None:
    measures = {"save": measure_saves, "load": measure_loads}
    if len(sys.argv) not in (2, 3) or sys.argv[1] not in measures:
        sys.exit(__doc__)
    start()
    # PyTorch's saving process joins a group through the store at this address.
    os.environ.update(MASTER_ADDR="127.0.0.1", DCP_USE_PREFIX_STORE="1", GLOO_SOCKET_IFNAME="lo")
    os.environ.setdefault("MASTER_PORT", "29517")
    torch.distributed.init_process_group("gloo", rank=0, world_size=1)
    with tempfile.TemporaryDirectory(dir=sys.argv[2] if sys.argv[2:] else ".") as folder:
        measures[sys.argv[1]](Training(), pathlib.Path(folder, "checkpoint").absolute())
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
