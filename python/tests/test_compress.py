import os

import ml_dtypes
import numpy as np
import pytest
from support import (
    ADDED_TYPES,
    NUMPY_TYPES,
    assert_same,
    baseline_stats,
    random_array,
    random_key,
    require,
)

import ferry


def weights(shape, dtype=ml_dtypes.bfloat16, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


@pytest.mark.parametrize("dtype", [*NUMPY_TYPES, *ADDED_TYPES])
def test_every_type_comes_back_bit_for_bit(dtype):
    random = np.random.default_rng(1)
    for shape in [(), (0, 3), (7,), (130, 129)]:
        values = random_array(random, shape, dtype)
        for source in (values, ferry.to_device(values)):
            parked = ferry.compress(source)
            assert (parked.shape, parked.dtype, parked.nbytes) == (shape, dtype, values.nbytes)
            assert parked.stored_bytes <= 1.01 * values.nbytes + 32
            assert_same(ferry.to_host(parked), values)
            assert_same(ferry.to_host(ferry.to_device(parked)), values)


@pytest.mark.parametrize(
    ("dtype", "ratio"),
    [(ml_dtypes.bfloat16, 1.47), ("f2", 1.15), ("f4", 1.18), (ml_dtypes.float8_e4m3fn, 1.17)],
)
def test_normal_values_shrink(dtype, ratio):
    parked = ferry.compress(ferry.to_device(weights(1 << 18, dtype)))
    assert parked.nbytes / parked.stored_bytes > ratio


def test_slices_and_index_lists_agree_with_numpy():
    random = np.random.default_rng(2)
    values = weights((40, 9, 310))
    parked = ferry.compress(values)
    for _ in range(40):
        key = random_key(random, values.shape)
        assert_same(ferry.to_host(parked[key]), values[key])
        assert_same(ferry.to_host(ferry.to_device(parked[key])), values[key])
    assert_same(ferry.to_host(ferry.to_device(parked.T)), values.T)
    rows = random.integers(0, 40, 25)
    for kind in ("device", "host"):
        chosen = ferry.empty((25, 9, 310), values.dtype, kind=kind)
        ferry.copy(parked, chosen, src_index=rows)
        assert_same(ferry.to_host(chosen), values[rows])


def test_a_structure_is_one_batch_and_keeps_its_other_values():
    state = {"layers": [weights((50, 300), seed=n) for n in range(20)], "step": 7}
    parked = ferry.compress(ferry.to_device(state))
    assert parked["step"] == 7
    assert {type(each) for each in parked["layers"]} == {ferry.CompressedArray}
    back = ferry.to_host(ferry.to_device(parked, non_blocking=True))
    for actual, expected in zip(back["layers"], state["layers"], strict=True):
        assert_same(actual, expected)


def test_asynchronous_copies_replace_the_contents():
    parked = ferry.empty((300, 300), "bfloat16", kind="compressed")
    gpu = ferry.empty((300, 300), "bfloat16")
    before = baseline_stats().pinned_in_use
    for seed in range(3):
        values = weights((300, 300), seed=seed)
        transfers = [ferry.copy_async(ferry.to_device(values), parked)]
        transfers.append(ferry.copy_async(parked, gpu))
        for each in transfers:
            each.wait()
        assert_same(ferry.to_host(gpu), values)
        assert 0 <= ferry.stats().pinned_in_use - before - parked.stored_bytes < 256


def test_floats_convert_on_the_cpu_and_files_work_on_both_sides(tmp_path):
    values = weights((200, 200), "f4")
    narrow = values.astype(ml_dtypes.bfloat16)
    np.save(tmp_path / "in.npy", values)
    parked = ferry.compress(ferry.open(tmp_path / "in.npy"), dtype="bfloat16")
    assert_same(ferry.to_host(parked), narrow)
    assert_same(ferry.to_host(ferry.to_device(parked, dtype="float32")), narrow.astype("f4"))
    ferry.save(tmp_path / "out.safetensors", {"a": parked, "b": ferry.compress(narrow[::-1])})
    loaded = ferry.to_host(ferry.load(tmp_path / "out.safetensors"))
    assert_same(loaded["a"], narrow)
    assert_same(loaded["b"], narrow[::-1])


def test_a_checkpoint_keeps_compressed_arrays_apart_and_restores_them(tmp_path):
    first, second = weights((90, 200), seed=1), weights((90, 200), seed=2)
    parked = ferry.compress([first, second])
    state = {"both": parked, "tied": parked[0], "rows": [each[40:] for each in parked]}
    ferry.save_async(tmp_path / "state.safetensors", state).wait()
    back = ferry.to_host(ferry.load(tmp_path / "state.safetensors"))
    arrays = [*back["both"], back["tied"], *back["rows"]]
    for actual, expected in zip(
        arrays, [first, second, first, first[40:], second[40:]], strict=True
    ):
        assert_same(actual, expected)
    ferry.save(tmp_path / "swapped.safetensors", [second, first])
    ferry.load(tmp_path / "swapped.safetensors", into=parked)
    assert_same(ferry.to_host(parked[0]), second)
    assert_same(ferry.to_host(parked[1]), first)


def test_tied_destinations_do_not_hide_compressed_ones():
    values, tied = weights(100, "f4"), np.zeros(100, "f4")
    parked = [ferry.empty(100, kind="compressed") for _ in range(2)]
    ferry.copy([values, values.copy(), values, values + 1], [tied, tied, *parked])
    assert_same(ferry.to_host(parked[0]), values)
    assert_same(ferry.to_host(parked[1]), values + 1)


def test_bad_copies_are_refused_and_the_contents_stay():
    values = weights((8, 8), "f4")
    parked = ferry.compress(values)
    blank = ferry.empty((8, 8), kind="compressed")
    gpu = ferry.to_device(values.astype("f8"))
    for error, words, action in [
        (ValueError, "never written", lambda: ferry.to_device(blank)),
        (ValueError, "never written", lambda: ferry.copy(blank, parked)),
        (ValueError, r"shape \(4, 8\)", lambda: ferry.copy(values[:4], parked)),
        (TypeError, "int32", lambda: ferry.copy(values.astype("i4"), parked)),
        (ValueError, "replaces all", lambda: ferry.copy(values[:4], parked[:4])),
        (ValueError, "replaces all", lambda: ferry.copy(values, parked.T)),
        (ValueError, "replaces all", lambda: ferry.copy(values[:1], parked, dst_index=[2])),
        (TypeError, "convert one first", lambda: ferry.copy(gpu, parked)),
        (TypeError, "convert one first", lambda: ferry.copy(gpu, ferry.to_device(values))),
        (TypeError, "pass dtype='float32'", lambda: ferry.copy(gpu, values.copy())),
        (ValueError, "on the host", lambda: ferry.copy(gpu, parked, dtype="float32")),
        (ValueError, "to memory first", lambda: ferry.compress(parked.T)),
        (ValueError, "also read", lambda: ferry.copy(parked, parked)),
        (ValueError, "compressed", lambda: ferry.pin(parked)),
        (TypeError, "compressed", lambda: ferry.matmul(parked, values)),
        (TypeError, "to_host", lambda: np.asarray(parked)),
        (ValueError, "like=", lambda: ferry.empty(3, kind="compressed", like=np)),
    ]:
        with pytest.raises(error, match=words):
            action()
    assert_same(ferry.to_host(parked), values)


def test_tensors_come_back_as_tensors_and_a_model_is_refused(torch):
    model = torch.nn.Linear(100, 100).bfloat16()
    back = ferry.to_host(ferry.compress(model.state_dict()), like=torch)
    assert torch.equal(back["weight"], model.weight)
    with pytest.raises(TypeError, match="state_dict"):
        ferry.compress(model)


def test_a_real_models_weights_shrink():
    if not (name := os.environ.get("FERRY_TEST_MODEL")):
        pytest.skip("FERRY_TEST_MODEL names a model to download")
    path = require("huggingface_hub").hf_hub_download(name, "model.safetensors")
    stored = ferry.open(path)
    largest = max((stored[key] for key in stored), key=lambda array: array.size)[:4096]
    parked = ferry.compress(largest, dtype="bfloat16")
    assert parked.nbytes / parked.stored_bytes > 1.45
    assert_same(ferry.to_host(parked), ferry.to_host(largest, dtype="bfloat16"))


def test_a_graph_uploads_into_a_tensor(cuda_torch):
    torch = cuda_torch
    values = torch.randn(40 << 20, device="cuda").bfloat16()
    parked, target = ferry.compress(values), torch.zeros_like(values)
    ferry.copy(parked, target)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ferry.copy_async(parked, target)
    for _ in range(2):
        target.zero_()
        graph.replay()
        assert torch.equal(target, values)
