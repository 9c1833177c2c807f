"""Runs the `ferry` command of the build that FERRY_BUILD names."""

import json
import os
import pathlib
import subprocess

import pytest

BUILD = pathlib.Path(os.environ["FERRY_BUILD"]).resolve()
FERRY = BUILD / "bin/ferry"
DATA = pathlib.Path(__file__).parent.parent / "data"
ON_GPU = os.environ.get("FERRY_BACKEND") == "cuda"
NO_GPU = {"FERRY_BACKEND": "", "CUDA_VISIBLE_DEVICES": ""}

on_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
on_host = pytest.mark.skipif(ON_GPU, reason="runs on the host back end alone")


def run(*words, env=None, check=True, **options):
    ended = subprocess.run(
        [str(word) for word in words],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
        **options,
    )
    assert not check or ended.returncode == 0, ended.stdout + ended.stderr
    return ended


def ferry(*words, **options):
    return run(FERRY, *words, **options)


def read(path):
    return json.loads(pathlib.Path(path).read_text())


def row(case="ferry", median=50.0, unit="GB/s", **others):
    figures = {"median": median, "min": median * 0.99, "max": median * 1.01, "samples": 100}
    place = {"suite": "copy", "case": case, "direction": "up", "bytes": 2**27}
    return place | {"unit": unit, "verified": True} | figures | others


def write(path, rows, host="node", gpu="H100", backend="cuda", **others):
    machine = {"host": host, "gpu": gpu}
    contents = {"schema": 1, "backend": backend, "machine": machine, "results": rows} | others
    pathlib.Path(path).write_text(json.dumps(contents, indent=1, ensure_ascii=False))
    return path
