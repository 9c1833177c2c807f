import os
import pathlib
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from support import assert_same_state, baseline_stats, random_array, require, run_python

import ferry
from ferry._io import _background_save, _saving


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def disk(monkeypatch):
    """An event that holds up every background write until it is set."""
    ready, write = threading.Event(), _saving.FilePlan.write

    def write_when_ready(*arguments):
        if threading.current_thread().name == "ferry-save":
            ready.wait()
        write(*arguments)

    monkeypatch.setattr(_saving.FilePlan, "write", write_when_ready)
    yield ready
    ready.set()


def join_writers():
    for thread in threading.enumerate():
        if thread.name == "ferry-save":
            thread.join()


def test_the_state_may_change_as_soon_as_the_call_returns(path, disk, monkeypatch):
    w = random_array(np.random.default_rng(1), (700, 900), "f4")
    on_gpu = ferry.to_device(w)
    state = {"gpu": on_gpu, "part": on_gpu[5:9, ::2], "host": w.copy().T, "losses": [1.0]}
    monkeypatch.chdir(path.parent)
    saving = ferry.save_async(path.name, state)
    monkeypatch.chdir("/")
    ferry.copy(np.zeros_like(w), on_gpu)
    state["host"][...] = 0
    state["losses"].append(2.0)
    assert not saving.done()
    assert not path.exists()
    disk.set()
    saving.wait()
    assert saving.done()
    expected = {"gpu": w, "part": w[5:9, ::2], "host": w.T, "losses": [1.0]}
    assert_same_state(ferry.load(path, device="cpu"), expected)


def test_a_signal_handler_can_save_while_a_save_is_starting(path, monkeypatch):
    state = {"w": np.arange(9.0), "step": 1}
    take_snapshot = _background_save._Writer._take_snapshot

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGUSR1)
        return take_snapshot(*arguments)

    monkeypatch.setattr(_background_save._Writer, "_take_snapshot", interrupted)
    last = path.with_name("last")
    usual = signal.signal(signal.SIGUSR1, lambda *_: ferry.save_async(last, state).wait())
    try:
        ferry.save_async(path, state).wait()
    finally:
        signal.signal(signal.SIGUSR1, usual)
    for each in path, last:
        assert_same_state(ferry.load(each, device="cpu"), state)


@pytest.mark.parametrize("keywords", [{}, {"dtype": "float16"}])
def test_the_file_is_the_one_that_save_writes(tmp_path, keywords):
    w = np.random.default_rng(2).normal(size=(30, 7))
    on_gpu = ferry.to_device(w)
    for x in [w.astype(">f4"), {"a": on_gpu.T, "b": w[:0]}, {}, [on_gpu, on_gpu[2], w, 3]]:
        ferry.save(tmp_path / "now", x, **keywords)
        ferry.save_async(tmp_path / "later", x, **keywords).wait()
        assert (tmp_path / "now").read_bytes() == (tmp_path / "later").read_bytes()


@pytest.mark.parametrize("second", [ferry.save, lambda *given: ferry.save_async(*given).wait()])
def test_saves_to_one_file_land_in_order(path, disk, second):
    path.with_name("link").symlink_to(path)
    first = ferry.save_async(path, {"w": np.zeros(9), "step": 1})
    waiting = threading.Event()

    def release_the_first_once_it_is_awaited():
        waiting.set()
        disk.set()
        return threading.Event.wait(first._ended)

    first._ended.wait = release_the_first_once_it_is_awaited
    second(path.with_name("link"), {"w": np.ones(9), "step": 2})
    assert waiting.is_set()
    assert_same_state(ferry.load(path, device="cpu"), {"w": np.ones(9), "step": 2})


def test_threads_that_save_at_once_each_get_their_own_state(tmp_path):
    def save(number):
        for _ in range(4):
            saving = ferry.save_async(tmp_path / str(number), [np.full(50_000 * number, number)])
        saving.wait()

    threads = [threading.Thread(target=save, args=[number]) for number in range(1, 5)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for number in range(1, 5):
        expected = [np.full(50_000 * number, number)]
        assert_same_state(ferry.load(tmp_path / str(number), device="cpu"), expected)


def test_one_snapshot_is_reused_until_trim(path):
    state = [ferry.to_device(np.ones(2**23, "u1"))]
    baseline = baseline_stats()
    before = baseline.pinned_in_use
    handles = [ferry.save_async(path, state) for _ in range(4)]
    handles[-1].wait()
    held = ferry.stats()
    assert 2**23 <= held.pinned_in_use - before <= 1.3 * 2**23
    assert held.pinned_cached == baseline.pinned_cached
    ferry.trim()
    assert ferry.stats().pinned_in_use == before


@pytest.mark.parametrize("read", [ferry.load, ferry.open])
@pytest.mark.parametrize("name", ["model.safetensors", ".", "link"])
def test_reading_waits_for_the_write(tmp_path, disk, read, name):
    path = tmp_path / "model.safetensors"
    (tmp_path / "link").symlink_to(path)
    ferry.save(path, {"step": 1})
    ended = ferry.save_async(path, {"step": 2})._ended
    ended.wait = lambda: disk.set() or threading.Event.wait(ended)
    assert read(tmp_path / name)["step"] == 2


def test_reading_another_file_does_not_wait(path, disk):
    ferry.save(path.with_name("other"), [1])
    saving = ferry.save_async(path, [2])
    assert ferry.load(path.with_name("other")) == [1]
    disk.set()
    saving.wait()


def test_wait_raises_a_failure_and_then_nothing_else_does(path):
    saving = ferry.save_async("/dev/full", [np.ones(9)])
    for _ in range(2):
        with pytest.raises(OSError, match="No space"):
            saving.wait()
    ferry.save_async(path, [1]).wait()


@pytest.mark.parametrize("save", [ferry.save, ferry.save_async])
def test_the_next_save_raises_a_failure_and_still_saves(path, save):
    kept = ferry.save_async("/dev/full", [1])
    join_writers()
    with pytest.raises(OSError, match=r"earlier save_async did not save '/dev/full'.*No space"):
        save(path, [2])
    assert ferry.load(path) == [2]
    save(path, [3])
    with pytest.raises(OSError, match="No space"):
        kept.wait()
    join_writers()


def test_a_load_raises_the_failure_that_left_its_file_stale(path, monkeypatch):
    ferry.save(path, [1])
    monkeypatch.setattr(_saving.FilePlan, "write", lambda *_: 1 / 0)
    ferry.save_async(path, [2])
    with pytest.raises(RuntimeError, match=r"did not save.*state.*division"):
        ferry.load(path)
    assert ferry.load(path) == [1]


def test_a_save_that_could_never_succeed_is_refused_at_once(tmp_path, disk):
    os.mkfifo(tmp_path / "pipe")
    w = np.ones(1)
    for name, state, error, cause in [
        ("nowhere/a", [1], FileNotFoundError, "no such folder"),
        (".", [1], IsADirectoryError, "directory"),
        ("a" * 300, [1], OSError, "too long"),
        ("pipe", [1], OSError, "pipe"),
        ("a.npy", {"w": w}, ValueError, "name of a NumPy file"),
        ("a.safetensors", w, ValueError, "a name"),
        ("a", {"__metadata__": w}, ValueError, "is taken"),
        ("a", ["x" * 10**8], ValueError, "limit"),
    ]:
        with pytest.raises(error, match=cause):
            ferry.save_async(tmp_path / name, state)
    with pytest.raises(TypeError, match="the path comes first"):
        ferry.save_async([1], tmp_path)
    assert os.listdir(tmp_path) == ["pipe"]


def test_exit_waits_for_the_write_and_reports_a_failure(tmp_path):
    ended = run_python(f"""
import atexit, os, threading
os.environ["FERRY_PINNED_LIMIT"] = "4M"
import ferry, numpy as np
os.chdir({str(tmp_path)!r})
write = ferry._io._saving.FilePlan.write
def write_after_main(*arguments):
    threading.main_thread().join()
    write(*arguments)
ferry._io._saving.FilePlan.write = write_after_main
def at_exit():
    ferry._io._saving.FilePlan.write = write
    ferry.save_async("at-exit", [2])
atexit.register(at_exit)
ferry.save_async("past-the-pinned-budget", [ferry.to_device(np.arange(2**20))])
if os.fork() == 0:
    ferry._io._background_save.WRITER.wait_for(b"past-the-pinned-budget")
    os._exit(0)
os.wait()
""")
    assert ended.returncode == 0, ended.stderr
    assert_same_state(ferry.load(tmp_path / "past-the-pinned-budget", like=np), [np.arange(2**20)])
    assert ferry.load(tmp_path / "at-exit") == [2]


def test_a_full_disk_fails_each_next_save_and_the_exit_and_leaves_the_previous_file(path):
    ferry.save(path, {"step": 1})
    ended = run_python(f"""
import ferry, numpy as np, resource
resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
for step in range(4):
    try:
        ferry.save_async({str(path)!r}, {{"step": 2, "w": np.ones(2**16)}})
    except OSError:
        print(step)
""")
    assert (ended.returncode, ended.stdout.split()) == (1, ["1", "2", "3"])
    assert ended.stderr.count(f"did not save '{path}'") == 1
    assert "File too large" in ended.stderr
    assert ferry.load(path) == {"step": 1}
    assert os.listdir(path.parent) == [path.name]


def resume_after_a_kill(torch, path, device):
    require("transformers")
    import training

    script = pathlib.Path(training.__file__)
    with subprocess.Popen([sys.executable, script, path, device]) as killed:
        threads = torch.get_num_threads()
        try:
            unbroken = training.Run(device, seed=0)
            unbroken.train_until(8)
            assert killed.wait(timeout=300) == -signal.SIGKILL
            resumed = training.Run(device, seed=1)
            resumed.restore(path)
            assert resumed.step in (3, 5)
            resumed.train_until(8)
        finally:
            torch.set_num_threads(threads)
    assert resumed.model.lm_head.weight is resumed.model.transformer.wte.weight
    assert {each["step"].device.type for each in resumed.optimizer.state.values()} == {"cpu"}
    assert_same_state(resumed.model.state_dict(), unbroken.model.state_dict())
    assert_same_state(resumed.optimizer.state_dict(), unbroken.optimizer.state_dict())


def test_a_killed_run_resumes_to_the_same_bits(torch, path):
    resume_after_a_kill(torch, path, "cpu")


def test_a_killed_run_resumes_to_the_same_bits_on_a_gpu(cuda_torch, path):
    resume_after_a_kill(cuda_torch, path, "cuda")


def test_the_snapshot_follows_the_current_stream(cuda_torch, path, disk):
    torch = cuda_torch
    with torch.cuda.stream(torch.cuda.Stream()):
        w = torch.zeros(2**24, device="cuda")
        torch.cuda._sleep(10**8)
        w.fill_(7)
        # Without `epoch` this would be a flat dict of arrays, which is saved with no sharing.
        state = {"w": w, "half": w[::2], "step": torch.tensor(1.0), "epoch": 3}
        saving = ferry.save_async(path, state)
        w.fill_(8)
        torch.cuda._sleep(10**8)
        w.fill_(9)
        disk.set()
        saving.wait()
        before = torch.cuda.memory_allocated()
        ferry.load(path, into=state | {"step": None})
        assert torch.cuda.memory_allocated() == before
        assert bool((w == 7).all())
    loaded = ferry.load(path, like=torch)
    assert loaded["half"].data_ptr() == loaded["w"].data_ptr()
