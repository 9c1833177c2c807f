"""Measures training a bf16 Llama of 4.3 GB with ferry.torch, beside FSDP2 and torchao.

It needs a GPU with 40 GB and `pip install transformers accelerate peft`. Without torchao, that peer
is skipped. ferry's budget is a third of the weights, and blocks are recomputed in the backward pass
except where the row `activations` says otherwise.
"""

import contextlib
import functools
import gc
import importlib
import importlib.util
import os
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from measure import GIB, seconds
from models import DEVICE, bytes_of, make_model, make_tokens, parameters_of
from processes import Measured, Phase, Processes
from rows import Rows
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import ferry.torch

MODEL = "llama-2b"
SEQUENCE_TOKENS = 1024
ADAMW = {"lr": 1e-4, "fused": True}
# Fused attention's gradients differ from run to run. So the first steps take PyTorch's slower,
# deterministic kernels and are verified, and the others take the usual ones and are timed.
VERIFIED_STEPS = 2
# The first of these loads other kernels, and does not count.
TIMED_STEPS = 4
SAMPLES_PER_WEIGHT = 4096
# Clipping may add the norm up in another order, and then a few updates round the other way.
CLIPPING_TOLERANCE = 0.1
LOSS_TOLERANCE = 0.01

PROCESSES, ROWS = Processes(), Rows()


class Work(NamedTuple):
    tokens: int
    is_lora: bool = False
    clips: bool = False
    in_backward: bool = False
    recomputes: bool = True


WORKS = {
    "lora-4096": Work(4096, is_lora=True),
    "lora-8192": Work(8192, is_lora=True),
    "clipping-16384": Work(16384, clips=True),
    "in-backward-8192": Work(8192, in_backward=True),
    "in-backward-16384": Work(16384, in_backward=True),
}
ACTIVATIONS = Work(4096, recomputes=False)


class Setup(NamedTuple):
    """How a contender trains: `saving` surrounds the forward pass."""

    optimizer: Any
    clip: Callable[[list[Any], float], object] = torch.nn.utils.clip_grad_norm_
    saving: Callable[[], Any] = contextlib.nullcontext
    handle: object = ""


def trainable(model: Any) -> list[Any]:
    return [each for each in model.parameters() if each.requires_grad]


def local(tensor: Any) -> Any:
    """In a group of one rank, a shard is the whole tensor."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def budget_for(model: Any) -> int:
    return bytes_of(model) // 3


def on_gpu(model: Any, _: Work, saving: Callable[[], Any] = contextlib.nullcontext) -> Setup:
    return Setup(torch.optim.AdamW(trainable(model), **ADAMW), saving=saving)


def by_ferry(model: Any, work: Work) -> Setup:
    handle = ferry.torch.offload(model, budget_for(make_model(MODEL, "meta")), device=DEVICE)
    optimizer = torch.optim.AdamW(trainable(model), **ADAMW)
    if not work.is_lora:
        ferry.torch.offload_optimizer(optimizer, in_backward=work.in_backward)
    return Setup(optimizer, handle=handle)


def clip_shards(weights: list[Any], largest: float) -> None:
    """`clip_grad_norm_` without its collective, which one rank does not need."""
    with torch.no_grad():
        gradients = [local(each.grad) for each in weights]
        scale = (largest / (torch.nn.utils.get_total_norm(gradients) + 1e-6)).clamp(max=1)
        for gradient in gradients:
            gradient.mul_(scale)


def by_fsdp(model: Any, _: Work) -> Setup:
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    backend = torch.distributed.get_default_backend_for_device(DEVICE)
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    mesh = init_device_mesh(DEVICE, (1,))
    blocks = [each for each in model.modules() if type(each).__name__.endswith("DecoderLayer")]
    # With one rank FSDP2 uploads a block when it is needed, so its prefetching is left unset.
    for module in *blocks, model:
        fully_shard(module, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=True))
    return Setup(torch.optim.AdamW(trainable(model), **ADAMW), clip_shards)


def by_torchao(model: Any, _: Work) -> Setup:
    offloaded = importlib.import_module("torchao.optim").CPUOffloadOptimizer
    return Setup(offloaded(trainable(model), torch.optim.AdamW, offload_gradients=True, **ADAMW))


CONTENDERS: dict[str, Callable[[Any, Work], Setup]] = {
    "resident": on_gpu,
    "ferry": by_ferry,
    "FSDP2": by_fsdp,
    "torchao": by_torchao,
    "ferry offload_activations": functools.partial(on_gpu, saving=ferry.torch.offload_activations),
    "save_on_cpu": functools.partial(
        on_gpu, saving=lambda: torch.autograd.graph.save_on_cpu(pin_memory=True)
    ),
}


class Trained(NamedTuple):
    """`checksums` and `updates` describe the trainable weights after the verified steps."""

    step_seconds: float
    losses: list[float]
    checksums: list[int]
    updates: Any
    placement: str


def summarise(weights: list[Any]) -> tuple[list[int], Any]:
    """A checksum of each weight's bits, and evenly spaced samples of them all."""
    checksums, samples = [], []
    with torch.no_grad():
        for weight in weights:
            flat = local(weight).to(DEVICE, copy=True).flatten()
            checksums.append(int(flat.view(torch.int32).sum()))
            samples.append(flat[:: len(flat) // SAMPLES_PER_WEIGHT + 1].float().cpu())
    return checksums, torch.cat(samples)


def model_for(work: Work) -> Any:
    model = make_model(MODEL, DEVICE).train()
    if work.recomputes:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    if not work.is_lora:
        return model
    peft = importlib.import_module("peft")
    config = peft.LoraConfig(r=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    # FSDP2 wants one type for all of a block's weights.
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False)


def train(phase: Phase, contender: str, work: Work) -> Trained:
    model = model_for(work)
    _, initial = summarise(trainable(model))
    setup = CONTENDERS[contender](model, work)
    weights, losses = trainable(model), []
    shape = (VERIFIED_STEPS + TIMED_STEPS, work.tokens // SEQUENCE_TOKENS, SEQUENCE_TOKENS)
    batches = make_tokens(MODEL, shape)

    def step(batch: Any) -> None:
        with setup.saving():
            loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        if work.clips:
            setup.clip(weights, 1.0)
        setup.optimizer.step()
        setup.optimizer.zero_grad()
        losses.append(loss.item())

    # The whole model was on the GPU while it was made.
    gc.collect()
    torch.cuda.empty_cache()
    phase("verified")
    torch.utils.deterministic.fill_uninitialized_memory = False
    torch.use_deterministic_algorithms(True)
    for batch in batches[:VERIFIED_STEPS]:
        step(batch)
    torch.use_deterministic_algorithms(False)
    phase(None)
    checksums, samples = summarise(weights)
    torch.cuda.empty_cache()
    phase("timed")
    times = [seconds(functools.partial(step, batch)) for batch in batches[VERIFIED_STEPS:]]
    phase(None)
    updates = samples - initial
    return Trained(statistics.median(times[1:]), losses, checksums, updates, str(setup.handle))


def trained(contender: str, work: Work) -> Measured[Trained]:
    return PROCESSES.measure(train, contender, work)


def compare(got: Trained, resident: Trained, work: Work) -> tuple[str, bool]:
    """How the results differ, and whether that is as little as ferry promises."""
    drift = max(abs(own / its - 1) for own, its in zip(got.losses, resident.losses, strict=True))
    error = float((got.updates - resident.updates).norm() / resident.updates.norm())
    has_same_losses = got.losses[:VERIFIED_STEPS] == resident.losses[:VERIFIED_STEPS]
    is_identical = has_same_losses and got.checksums == resident.checksums
    verified = "identical" if is_identical else f"DIFFERENT, with updates off by {error:.1e}"
    is_right = is_identical or (work.clips and error <= CLIPPING_TOLERANCE)
    text = f"verified steps {verified}; all losses within {drift:.1e}"
    return text, is_right and drift <= LOSS_TOLERANCE


def report(title: str, contender: str, work: Work, resident: Trained) -> None:
    with ROWS.attempt(title):
        run = trained(contender, work)
        taken, host = run.result.step_seconds, run.host_peak()
        difference, is_right = compare(run.result, resident, work)
        lines = [
            f"  {title}: {taken:.3f} s a step, {resident.step_seconds / taken:.2f} of resident "
            f"speed; {difference}",
            *(
                f"    GPU peak in {name} steps: {each.on_gpu()}"
                for name, each in run.phases.items()
            ),
            f"    PyTorch holds {run.phases['timed'].pytorch_at_end / GIB:.2f} GiB between steps",
            f"    Host peak: {host / GIB:.2f} GiB, "
            f"{host / parameters_of(make_model(MODEL, 'meta')):.2f} bytes a parameter",
            *(f"    {line}" for line in run.result.placement.splitlines()),
        ]
        print("\n".join(lines), flush=True)
        if "ferry" in contender and not is_right:
            raise RuntimeError("ferry's losses or weights are not the resident model's")


def why_not_torchao(work: Work) -> str | None:
    if work.is_lora:
        return "it leaves frozen weights on the GPU"
    if work.clips:
        return "it cannot clip gradients"
    return None if importlib.util.find_spec("torchao") else "it is not installed"


def measure_speed(work: Work) -> None:
    shape = make_model(MODEL, "meta")
    print(
        f"{work.tokens} tokens a step on {bytes_of(shape) / GIB:.2f} GiB of weights, in a budget "
        f"of {budget_for(shape) / GIB:.2f} GiB, to which activations add",
        flush=True,
    )
    resident = trained("resident", work).result
    for contender in "resident", "ferry", "FSDP2":
        report(contender, contender, work, resident)
    if reason := why_not_torchao(work):
        print(f"  torchao is skipped: {reason}", flush=True)
    else:
        report("torchao, with the weights on the GPU", "torchao", work, resident)


def measure_host_bytes() -> None:
    print("Peak host bytes a parameter, beyond what the resident run takes", flush=True)
    parameters = parameters_of(make_model(MODEL, "meta"))
    cases = {"frozen": WORKS["lora-4096"], "with gradients and AdamW": WORKS["clipping-16384"]}
    for title, work in cases.items():
        for contender in "ferry", "FSDP2":
            with ROWS.attempt(f"{title}, {contender}"):
                run, resident = trained(contender, work), trained("resident", work)
                extra = (run.host_peak() - resident.host_peak()) / parameters
                difference, _ = compare(run.result, resident.result, work)
                print(f"  {title:<26}{contender:<7}{extra:.2f}; {difference}", flush=True)


def measure_activations() -> None:
    print(
        f"{ACTIVATIONS.tokens} tokens a step with fused attention, and the weights and AdamW's "
        "state on the GPU",
        flush=True,
    )
    resident = trained("resident", ACTIVATIONS).result
    for contender in "resident", "ferry offload_activations":
        report(contender, contender, ACTIVATIONS, resident)
        recomputing = ACTIVATIONS._replace(recomputes=True)
        report(f"{contender}, recomputing", contender, recomputing, resident)
    report("save_on_cpu", "save_on_cpu", ACTIVATIONS, resident)


def main() -> None:
    # Deterministic kernels need this, which is the size that PyTorch chooses on Hopper anyway.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    speeds = {row: functools.partial(measure_speed, work) for row, work in WORKS.items()}
    others = {"host-bytes": measure_host_bytes, "activations": measure_activations}
    ROWS.main(__doc__, {**speeds, **others})


if __name__ == "__main__":
    main()
