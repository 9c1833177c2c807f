import gc
import os
import threading

import numpy as np
import pytest
from support import baseline_stats, run_python

import ferry
from ferry import _core, _frameworks

GIB = 1 << 30


@pytest.mark.parametrize("shared", [False, True])
def test_a_large_array_goes_back_to_the_driver_when_it_is_deleted(shared):
    ferry.trim()
    array = ferry.empty(3 * GIB, "uint8")
    if shared:
        array.__dlpack__()
    del array
    assert ferry.stats().device_cached <= GIB


@pytest.mark.parametrize("shared", [False, True])
def test_pytorch_can_have_the_memory_of_a_deleted_array(cuda_torch, shared):
    cuda_torch.cuda.empty_cache()
    size = int(0.6 * cuda_torch.cuda.mem_get_info()[0])
    array = ferry.empty(size, "uint8")
    if shared:
        cuda_torch.from_dlpack(array).fill_(1)
    del array
    assert cuda_torch.empty(size, dtype=cuda_torch.uint8, device="cuda").numel() == size
    cuda_torch.cuda.empty_cache()


def test_subnormal_numbers_survive_a_thread_that_flushes_them(torch):
    halves = np.array([6e-5, 1e-6], "float16")
    expected = halves.astype("float32").tobytes()
    torch.set_flush_denormal(True)
    try:
        arrived = ferry.to_host(ferry.to_device(halves, dtype="float32")).tobytes()
    finally:
        torch.set_flush_denormal(False)
    assert arrived == expected


def test_thousands_of_interleaved_blocks_are_copied():
    blocks = np.arange(8000 * 32 * 16, dtype="int32").reshape(8000, 32, 16)
    cache = np.zeros((32, 8000, 16), "int32")
    ferry.copy(list(blocks), [cache[:, i] for i in range(8000)])
    assert np.array_equal(cache, blocks.transpose(1, 0, 2))


def test_twenty_thousand_tiny_arrays_go_as_one_list():
    values = np.arange(20_000 * 4).reshape(-1, 4)
    assert np.array_equal(ferry.to_host(ferry.to_device(list(values))), values)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_reads_a_pinned_array_even_after_its_parent_lets_go():
    pinned = ferry.empty(1 << 20, "int32", kind="pinned")
    ferry.copy_async(ferry.to_device(np.full(1 << 20, 7, "int32")), pinned).wait()
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        status = 1
        try:
            os.read(reader, 1)
            status = int(not (np.asarray(pinned) == 7).all())
        finally:
            os._exit(status)
    del pinned
    for _ in range(3):
        np.asarray(ferry.empty(1 << 20, "int32", kind="pinned")).fill(9)
    os.write(writer, b"x")
    assert os.waitpid(child, 0)[1] == 0


def test_the_parents_copies_reach_a_pinned_array_after_data_loader_workers_read_it(torch):
    ended = run_python("""
import ferry, numpy as np, torch
pinned = ferry.empty((8, 1000), "int32", kind="pinned")
for value in (3, 4):
    ferry.copy(ferry.to_device(np.full((8, 1000), value, "int32")), pinned)
    rows = torch.utils.data.DataLoader(
        np.asarray(pinned), num_workers=1, multiprocessing_context="fork"
    )
    print(sum(int(row.sum()) for row in rows))
""")
    assert ended.stdout.split() == ["24000", "32000"], ended.stderr


@pytest.mark.parametrize("kind", ["device", "pinned"])
def test_a_release_waits_while_a_framework_captures(kind):
    def in_use():
        return ferry.stats().device_in_use + ferry.stats().pinned_in_use

    gc.collect()
    before = in_use()
    array = ferry.empty(1 << 22, "uint8", kind=kind)
    array.__dlpack__()
    _core.set_capture_probe(lambda: True)
    try:
        del array
        assert in_use() == before + (1 << 22)
    finally:
        _core.set_capture_probe(_frameworks.is_capturing)
    assert in_use() == before


@pytest.mark.parametrize("on_another_thread", [False, True])
def test_a_torch_capture_survives_the_release_of_arrays(cuda_torch, on_another_thread):
    torch = cuda_torch
    before = baseline_stats().device_in_use
    doomed = [ferry.empty(1 << 20), ferry.empty(1 << 20), ferry.empty(100, kind="pinned")]
    doomed.append(torch.from_dlpack(doomed.pop(0)))
    total, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += 1
        if on_another_thread:
            thread = threading.Thread(target=doomed.clear)
            thread.start()
            thread.join()
        doomed.clear()
        total += 1
    graph.replay()
    assert total.tolist() == [2] * 4
    assert ferry.stats().device_in_use == before


def test_a_cupy_capture_survives_the_release_of_an_array(cupy):
    doomed = [cupy.asarray(ferry.empty(1 << 20))]
    total = cupy.zeros(4)
    total += 0
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        total += 1
        doomed.clear()
        stream.end_capture().launch()
        assert total.get().tolist() == [1] * 4


def test_a_tensor_that_the_graph_allocates_is_captured(cuda_torch):
    ended = run_python("""
import os
os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"
import ferry, torch
pinned = torch.zeros(1000).pin_memory()
result, graph = torch.zeros(1000, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    d = torch.empty(1000, device="cuda")
    ferry.copy_async(pinned, d)
    result.copy_(d)
    del d
pinned.fill_(7)
graph.replay()
print(result.sum().item())
""")
    assert ended.stdout.strip() == "7000.0", ended.stderr
