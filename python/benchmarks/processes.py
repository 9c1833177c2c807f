"""Runs each measurement in a fresh process, and watches that process's memory from outside.

A watching thread inside it would take the interpreter's lock from the work that is being timed.
"""

import dataclasses
import multiprocessing
import os
import pickle
import time
import traceback
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from measure import GIB, resident_bytes
from models import CONFIGS, DEVICE, make_model

_Result = TypeVar("_Result")
_LONGEST_SECONDS = 120
_SAMPLE_SECONDS = 0.005
_STARTED_TOGETHER = 12

# Ends the current phase of a measurement, and begins the named one. With None, nothing is watched.
Phase = Callable[[str | None], None]


class Memory(NamedTuple):
    """A phase's bytes. The driver's and the host's are peaks above those of an idle process.

    The driver's count the whole GPU, which must be otherwise idle. The host's count mapped files.
    """

    driver: int
    pytorch: int
    pytorch_at_end: int
    host: int

    def on_gpu(self) -> str:
        return f"{self.driver / GIB:.2f} GiB by the driver, {self.pytorch / GIB:.2f} by PyTorch"


@dataclasses.dataclass(frozen=True)
class Measured(Generic[_Result]):
    """`idle_host_bytes` is what the imports and CUDA's start take."""

    result: _Result
    phases: dict[str, Memory]
    idle_host_bytes: int

    def host_peak(self) -> int:
        return max(memory.host for memory in self.phases.values())


def _used_on_gpu() -> int:
    free, total = torch.cuda.mem_get_info()
    return int(total - free)


def _serve(parent: Any) -> None:
    def phase(name: str | None) -> None:
        torch.cuda.synchronize()
        counts = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
        parent.send(("phase", (name, counts)))
        parent.recv()
        torch.cuda.reset_peak_memory_stats()

    # transformers imports an architecture at its first use.
    for name in CONFIGS:
        make_model(name, "meta")
    parent.send("imported")
    try:
        work, arguments = parent.recv()
    except EOFError:  # The program has ended without needing this process.
        return
    try:
        # Every contender needs CUDA and cuBLAS, so their start is left out.
        square = torch.ones(64, 64, dtype=torch.bfloat16, device=DEVICE)
        (square @ square).cpu()
        phase(None)
        # PyTorch would make a pipe share tensors through this process, which is about to end.
        parent.send(("result", pickle.dumps(work(phase, *arguments))))
    except Exception:
        parent.send(("failure", traceback.format_exc()))


def _watch(pid: int, child: Any) -> Measured[Any] | str:
    """Returns the measurement, or why there is none."""
    deadline = time.monotonic() + _LONGEST_SECONDS
    phases: dict[str, Memory] = {}
    name, idle, driver, host = None, None, 0, 0
    while time.monotonic() < deadline:
        has_message = child.poll(_SAMPLE_SECONDS)
        driver, host = max(driver, _used_on_gpu()), max(host, resident_bytes(pid))
        if not has_message:
            continue
        kind, content = child.recv()
        if kind == "failure":
            return str(content)
        idle = idle or (_used_on_gpu(), resident_bytes(pid))
        if kind == "result":
            return Measured(pickle.loads(content), phases, idle[1])
        following, (peak, at_end) = content
        if name is not None:
            phases[name] = Memory(driver - idle[0], peak, at_end, host - idle[1])
        name, driver, host = following, 0, 0
        child.send("go on")
    return f"it did not end within {_LONGEST_SECONDS} seconds"


class Processes:
    """Processes that each make one measurement. Those left over end with the program."""

    def __init__(self) -> None:
        self._idle: list[tuple[Any, Any]] = []
        self._outcomes: dict[object, Measured[Any] | str] = {}

    def _start_several(self) -> None:
        """Imports take as long as a measurement, so they run side by side while none is timed."""
        spawn = multiprocessing.get_context("spawn")
        started = []
        for _ in range(min(_STARTED_TOGETHER, len(os.sched_getaffinity(0)))):
            child, parent = spawn.Pipe()
            process = spawn.Process(target=_serve, args=(parent,), daemon=True)
            process.start()
            parent.close()
            started.append((process, child))
        for _, child in started:
            child.recv()
        self._idle = started

    def measure(self, work: Callable[..., _Result], *arguments: Any) -> Measured[_Result]:
        """Calls `work(phase, *arguments)`. Rows that ask for the same call share its outcome.

        Raises:
            RuntimeError: If the call fails, hangs or crashes.
        """
        if (call := (work, arguments)) not in self._outcomes:
            self._outcomes[call] = self._run(call)
        if isinstance(outcome := self._outcomes[call], str):
            raise RuntimeError(outcome)
        return outcome

    def _run(self, call: object) -> Measured[Any] | str:
        if not self._idle:
            self._start_several()
        process, child = self._idle.pop()
        try:
            child.send(call)
            return _watch(process.pid, child)
        except (EOFError, ConnectionError):
            process.join(5)
            return f"its process ended with the status {process.exitcode}"
        finally:
            process.kill()
            process.join()
