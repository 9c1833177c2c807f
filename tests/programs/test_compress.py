import json
import os
import pathlib
import pty
import subprocess

import numpy as np
import pytest
import safetensors.numpy
from command import DATA, FERRY, NO_GPU, ferry

HERE = pathlib.Path()


def tensors(seed=0):
    values = np.random.default_rng(seed).normal(size=(300, 200))
    return {f"w{seed}": values.astype("f4"), f"n{seed}": np.arange(5), f"e{seed}": values[:0]}


def files_in(folder):
    found = (each for each in pathlib.Path(folder).rglob("*") if each.is_file())
    return sorted(str(each.relative_to(folder)) for each in found)


def assert_same_file(one, other):
    with safetensors.safe_open(one, "np") as a, safetensors.safe_open(other, "np") as b:
        assert (a.metadata(), a.keys()) == (b.metadata(), b.keys())
        for name in a.keys():  # noqa: SIM118 - it is no dict
            np.testing.assert_array_equal(a.get_tensor(name), b.get_tensor(name), strict=True)


@pytest.mark.parametrize("env", [{}, NO_GPU])
def test_a_file_comes_back_with_its_tensors_and_metadata(env):
    safetensors.numpy.save_file(tensors(), "a.safetensors", {"format": "np"})
    assert "verified" in ferry("compress", "a.safetensors", "a.ferry", env=env).stdout
    assert os.path.getsize("a.ferry") < 0.86 * os.path.getsize("a.safetensors")
    ferry("decompress", "a.ferry", "b.safetensors", env=env)
    assert_same_file("a.safetensors", "b.safetensors")
    assert files_in(HERE) == ["a.ferry", "a.safetensors", "b.safetensors"]


def test_a_fortran_array_in_the_other_byte_order_comes_back():
    values = tensors()["w0"].T
    np.save("a.npy", values.astype(">f4"))
    ferry("compress", "a.npy", "a.ferry")
    ferry("decompress", "a.ferry", "b.npy")
    np.testing.assert_array_equal(np.load("b.npy"), values, strict=True)


def test_a_folder_keeps_its_other_files():
    pathlib.Path("model/vae").mkdir(parents=True)
    names = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    names.append("vae/diffusion_pytorch_model.fp16.safetensors")
    for seed, name in enumerate(names):
        safetensors.numpy.save_file(tensors(seed), f"blob{seed}")
        os.symlink(os.path.abspath(f"blob{seed}"), f"model/{name}")
    index = {"weight_map": {"w0": names[0], "w1": names[1]}, "metadata": {"a.safetensors": 1}}
    pathlib.Path("model/model.safetensors.index.json").write_text(json.dumps(index))
    pathlib.Path("model/config.json").write_text("{}")
    ferry("compress", "model/", "small/")
    assert files_in("small") == [x.replace(".safetensors", ".ferry") for x in files_in("model")]
    renamed = json.loads(pathlib.Path("small/model.ferry.index.json").read_text())
    assert renamed["weight_map"]["w1"] == "model-00002-of-00002.ferry"
    assert renamed["metadata"] == index["metadata"]
    ferry("decompress", "small", "back")
    assert files_in("back") == files_in("model")
    for name in files_in("model"):
        if name in names:
            assert_same_file(f"model/{name}", f"back/{name}")
        else:
            assert (HERE / "back" / name).read_bytes() == (HERE / "model" / name).read_bytes()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["compress", "model/a.safetensors", "model/a.safetensors"], "never overwritten"),
        (["compress", "model", "model/small"], "inside the source"),
        (["compress", "model/a.safetensors", "b.safetensors"], "end the name in .ferry"),
        (["compress", "model/a.safetensors", "b.npy"], " 'b.npy' is the name of an ordinary"),
        (["compress", "model/a.safetensors", "absent/a.ferry"], "No such file"),
        (["compress", "bad.ferry", "b.ferry"], "compressed already"),
        (["compress", DATA / "distributed-v1", "small"], "distributed checkpoint"),
        (["decompress", "model/a.safetensors", "b.safetensors"], "not compressed"),
        (["decompress", "model", "back"], "no .ferry file"),
        (["decompress", "bad.ferry", "b.safetensors"], "tensor 'steps' fails its checksum"),
    ],
)
def test_a_refusal_leaves_nothing_behind(words, cause):
    os.mkdir("model")
    safetensors.numpy.save_file(tensors(), "model/a.safetensors")
    damaged = (DATA / "compressed-v1-small.ferry").read_bytes()[:-1] + b"x"
    pathlib.Path("bad.ferry").write_bytes(damaged)
    before = sorted(HERE.rglob("*"))
    ended = ferry(*words, check=False)
    assert ended.returncode != 0
    assert cause in ended.stderr
    assert sorted(HERE.rglob("*")) == before


def test_a_terminal_gets_a_progress_bar():
    safetensors.numpy.save_file(tensors(), "a.safetensors")
    screen, terminal = pty.openpty()
    command = [FERRY, "compress", "a.safetensors", "a.ferry"]
    subprocess.run(command, stderr=terminal, check=True, timeout=60)
    assert b"#] writing a.ferry" in os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
