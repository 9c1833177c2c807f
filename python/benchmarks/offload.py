"""Measures ferry.torch on a bf16 transformer of 4.3 GB beside its peers, on a GPU.

Usage: offload.py weights|sleep|load [FOLDER]. It needs `pip install transformers
accelerate diffusers`, and for `load` a folder with room for 5 GB.
"""

import ctypes
import gc
import statistics
import sys
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import accelerate
import torch
import transformers
from diffusers.hooks import apply_group_offloading
from measure import Case, finished, link_speed, pinned_upload, race, resident_bytes, seconds, start
from models import DEVICE, bytes_of, make_model, make_tokens
from processes import Phase, Processes

import ferry
import ferry.torch

MODEL = "llama-2b"
FEW_TOKENS = (1, 16)
MANY_TOKENS = (16, 1024)


def make_blocks(device: str) -> Any:
    """The model without its head, so that blocks of one size are nearly all of it."""
    return make_model(MODEL, device, transformers.AutoModel)


def output_of(model: Any, tokens: Any) -> Any:
    with torch.no_grad():
        return model(tokens).last_hidden_state


def by_diffusers(model: Any, **options: bool) -> None:
    device = torch.device(DEVICE)
    apply_group_offloading(model, device, num_blocks_per_group=1, use_stream=True, **options)


OFFLOADERS: dict[str, Callable[[Any], object]] = {
    "accelerate": lambda model: accelerate.cpu_offload(model, torch.device(DEVICE)),
    "diffusers": by_diffusers,
    "diffusers, record_stream": lambda model: by_diffusers(model, record_stream=True),
    # Streaming takes all of three blocks, so no weight stays on the GPU, compressed or not.
    "ferry": lambda model: ferry.torch.offload(model, 3 * bytes_of(model.layers[0]), device=DEVICE),
}


class Offloaded(NamedTuple):
    set_up_seconds: float
    host_bytes: int
    peak_gpu_bytes: int
    few_tokens_seconds: float
    many_tokens_slowdown: float
    is_identical: bool


def seconds_per_pass(model: Any, tokens: Any, passes: int = 3) -> float:
    """Passes follow each other, so that what is uploaded ahead for the next one is paid for."""

    def run() -> None:
        for _ in range(passes):
            output_of(model, tokens)

    run()
    return statistics.median(seconds(run) for _ in range(3)) / passes


def run_offloaded(_: Phase, name: str) -> Offloaded:
    model = make_blocks(DEVICE)
    few, many = make_tokens(MODEL, FEW_TOKENS), make_tokens(MODEL, MANY_TOKENS)
    expected = [output_of(model, tokens).cpu() for tokens in (few, many)]
    resident_seconds = seconds_per_pass(model, many)
    before = resident_bytes()
    model.cpu()
    set_up = seconds(lambda: OFFLOADERS[name](model))
    gc.collect()
    # glibc may keep the memory that the weights had on the CPU, whichever way has freed it.
    ctypes.CDLL(None).malloc_trim(0)
    torch.cuda.reset_peak_memory_stats()
    few_seconds = seconds_per_pass(model, few)
    host, peak = resident_bytes() - before, torch.cuda.max_memory_allocated()
    slowdown = seconds_per_pass(model, many) / resident_seconds
    outputs = [output_of(model, tokens).cpu() for tokens in (few, many)]
    is_identical = all(map(torch.equal, outputs, expected))
    return Offloaded(set_up, host, peak, few_seconds, slowdown, is_identical)


def measure_weights() -> None:
    nbytes = bytes_of(make_blocks("meta"))
    link = link_speed(nbytes)
    print(
        f"\n{nbytes / 1e9:.2f} GB in a budget of three blocks, on a link of {link / 1e9:.1f} GB/s"
    )
    # A process of its own shows each one's host memory, and its first set-up.
    processes = Processes()
    for name in OFFLOADERS:
        result = processes.measure(run_offloaded, name).result
        print(
            f"  {name:<26}few tokens {nbytes / result.few_tokens_seconds / link:.2f} of the link, "
            f"many {result.many_tokens_slowdown:.2f} of the resident time, "
            f"host memory {result.host_bytes / nbytes:.2f} of the weights, "
            f"set-up {result.set_up_seconds / nbytes * 1e9:.2f} s/GB, "
            f"GPU peak {result.peak_gpu_bytes / 1e9:.2f} GB, "
            f"outputs {'identical' if result.is_identical else 'DIFFERENT'}",
            flush=True,
        )
        if name == "ferry" and not result.is_identical:
            sys.exit("ferry gave wrong outputs")


def measure_sleep() -> None:
    model, tokens = make_blocks(DEVICE), make_tokens(MODEL, FEW_TOKENS)
    nbytes, expected = bytes_of(model), output_of(model, tokens)
    link = link_speed(nbytes)
    ways: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
        ".cpu(), .cuda()": (
            lambda: (model.cpu(), torch.cuda.empty_cache()),
            lambda: model.to(DEVICE),
        ),
        "ferry sleep, wake": (lambda: ferry.torch.sleep(model), lambda: ferry.torch.wake(model)),
        "ferry move": (
            lambda: (ferry.torch.move(model, "cpu"), torch.cuda.empty_cache()),
            lambda: ferry.torch.move(model, DEVICE),
        ),
    }
    print(f"\n{nbytes / 1e9:.2f} GB off the GPU and back, on a link of {link / 1e9:.1f} GB/s")
    peer = 0.0
    for name, (leave, come_back) in ways.items():
        torch.cuda.empty_cache()
        downs, ups = [], []
        for _ in range(4):
            # `sleep` would skip weights that had not changed.
            for weight in model.parameters():
                weight.data.neg_()
            downs.append(seconds(leave))
            ups.append(seconds(come_back))
        if not torch.equal(output_of(model, tokens), expected):
            sys.exit(f"{name} gave wrong weights")
        peer, up = peer or downs[0], nbytes / statistics.median(ups)
        print(
            f"  {name:<20}first down {nbytes / downs[0] / 1e9:6.2f} GB/s "
            f"({peer / downs[0]:.1f} x .cpu()), later {nbytes / downs[-1] / 1e9:6.2f} GB/s, "
            f"up {up / 1e9:6.2f} GB/s ({up / link:.2f} of the link)",
            flush=True,
        )


def measure_load() -> None:
    saved, tokens = make_blocks(DEVICE), make_tokens(MODEL, FEW_TOKENS)
    nbytes, expected = bytes_of(saved), output_of(saved, tokens)
    empty: list[Any] = []

    def is_right(_: int, model: Any) -> bool:
        return bool(torch.equal(output_of(model, tokens), expected))

    with tempfile.TemporaryDirectory(dir=sys.argv[2] if sys.argv[2:] else ".") as folder:
        saved.save_pretrained(folder, max_shard_size="2GB")

        def by_transformers(_: int) -> Any:
            return finished(transformers.AutoModel.from_pretrained(folder, device_map=DEVICE))

        def by_ferry(model: Any) -> Any:
            ferry.torch.load_model(model, folder, device=DEVICE)
            return model

        cases = {
            "pinned": pinned_upload(nbytes),
            "from_pretrained": Case(by_transformers, is_right),
            "ferry load_model": Case(
                lambda _: by_ferry(empty.pop()), is_right, lambda: empty.append(make_blocks("meta"))
            ),
            "ferry, and construction": Case(lambda _: by_ferry(make_blocks("meta")), is_right),
        }
        race(f"A cached folder of {nbytes / 1e9:.2f} GB", nbytes, cases, 5)


def main() -> None:
    measures = {
        "weights": measure_weights,
        "sleep": measure_sleep,
        "load": measure_load,
    }
    if len(sys.argv) not in (2, 3) or sys.argv[1] not in measures:
        sys.exit(__doc__)
    start()
    transformers.logging.disable_progress_bar()
    measures[sys.argv[1]]()


if __name__ == "__main__":
    main()
