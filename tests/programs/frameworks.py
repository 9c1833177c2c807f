"""Programs that know nothing of ferry. Each prints a digest of its results."""

import hashlib
import os
import sys
import threading

import numpy as np

DATA = np.random.default_rng(0).standard_normal((4096, 2048), dtype=np.float32)


def with_torch():
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2048, 512), torch.nn.Linear(512, 2048)).cuda()
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    for pinned in [False, True]:
        batches = torch.utils.data.DataLoader(DATA, 512, num_workers=2, pin_memory=pinned)
        for batch in batches:
            on_gpu = batch.cuda(non_blocking=True)
            optimiser.zero_grad()
            (model(on_gpu) - on_gpu).square().mean().backward()
            optimiser.step()
    given = torch.zeros(DATA.shape, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(graph):
        result = given * 2 + model[1].bias
    given.copy_(torch.from_numpy(DATA))
    graph.replay()
    return [result.cpu().numpy(), *(each.detach().cpu().numpy() for each in model.parameters())]


def with_torch_threads():
    """Kernels that another thread launches once a download has begun must come after it."""
    import torch

    on_gpu = torch.empty(16384, 4096, device="cuda")
    last, ones = on_gpu[-256:], torch.ones(4096, 4096, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        last.fill_(2)

    def once_begun(write, back, watching):
        write()
        torch.cuda.synchronize()
        watching.wait()
        while back[0, 0] == 0:
            pass
        write()

    for write in [
        lambda: last.fill_(2),
        lambda: torch.mm(ones[:256], ones, out=last),
        lambda: torch.addmm(ones[0], ones[:256], ones, out=last),
        graph.replay,
    ]:
        back, watching = np.zeros(on_gpu.shape, np.float32), threading.Barrier(2)
        writer = threading.Thread(target=once_begun, args=(write, back, watching))
        writer.start()
        watching.wait()
        on_gpu.fill_(1)
        torch.from_numpy(back).copy_(on_gpu)
        writer.join()
        yield back


def with_cupy():
    import cupy

    filled = cupy.empty(DATA.shape, DATA.dtype)
    with cupy.cuda.Stream(non_blocking=True):
        filled.set(DATA)
        return [(filled * 2).get(), cupy.asarray(DATA[:, ::2]).get()]


def with_jax():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax

    return [np.asarray(jax.device_put(DATA) * 2)]


if __name__ == "__main__":
    for array in globals()[f"with_{sys.argv[1]}"]():
        print(hashlib.sha256(array.tobytes()).hexdigest())
