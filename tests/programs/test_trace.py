import sys

import pytest
from command import NO_GPU, ON_GPU, ferry, on_host, read
from guests import DRIVER, DRIVER_GUEST, GUESTS

# The stand-in serves the guest alone; ferry measures its own rates on the back end under test.
GUEST = ["env", *(f"{name}={value}" for name, value in DRIVER.items())]
MIB = 2**20


def findings(path):
    totals = {}
    for each in read(path)["trace"]["findings"]:
        count, size = totals.get(each["id"], (0, 0))
        totals[each["id"]] = (count + each["count"], size + each["bytes"])
    return totals


def test_every_kind_of_waste_is_found_at_its_place():
    words = ["--json", "a", "--timeline", "b", "--", *GUEST, DRIVER_GUEST, "waste"]
    ended = ferry("trace", *words)
    assert findings("a") == {
        "pageable-copies": (6, 24 * MIB),
        "tiny-copies": (200, 200 * 64),
        "narrow-rows": (1, 8 * (MIB // 8 - 1)),
        "blocked-async": (1, 4 * MIB),
        "repeated-pinning": (5, 20 * MIB),
        "repeated-allocation": (5, 5 * MIB),
        "unused-pinned": (1, 64 * MIB),
    }
    found = read("a")["trace"]["findings"]
    assert [each["seconds"] for each in found] == sorted(
        (f["seconds"] for f in found), reverse=True
    )
    for each in found:
        assert "waste.cpp:" in each["site"]
        assert "wasteful_calls" in each["site"]
        assert 0 <= each["saving"] <= each["seconds"]
        assert each["id"] in ended.stderr
    assert ("a CPU's" in ended.stderr) != ON_GPU
    assert any("gpu_seconds" in each for each in read("a")["trace"]["calls"])
    spans = [each for each in read("b")["traceEvents"] if each["ph"] == "X"]
    assert {"copy up, pageable", "copy up", "pin", "unpin", "free"} <= {s["name"] for s in spans}
    assert min(each["ts"] for each in spans) == 0
    assert all(0 <= each["dur"] < 60e6 for each in spans)


def test_every_way_to_allocate_is_seen():
    ferry("trace", "--json", "a", *GUEST, DRIVER_GUEST, "allocations")
    assert findings("a") == {
        "repeated-allocation": (4, 4 * 1000 * 300),
        "repeated-pinning": (8, 12 * MIB),
        "unused-pinned": (1, 64 * MIB),
    }


@on_host
def test_a_release_is_not_charged_to_the_next_block_at_its_address():
    ferry("trace", "--json", "a", *GUEST, "STAND_IN_UNPINS_SLOWLY=1", DRIVER_GUEST, "handover")
    assert findings("a") == {}
    calls = read("a")["trace"]["calls"]
    assert sum(each["count"] for each in calls if each["bytes"] >= 64 * MIB) == 2


def test_children_are_traced_however_they_end():
    script = f"{DRIVER_GUEST} once; {DRIVER_GUEST} once die; exit 5"
    assert ferry("trace", "--json", "a", *GUEST, "sh", "-c", script, check=False).returncode == 5
    assert read("a")["trace"]["processes"] == 2
    assert findings("a")["pageable-copies"][0] == 4


PYTHON_GUEST = """import ctypes, resource
cuda = ctypes.CDLL("libcuda.so.1")
context, gpu, host = ctypes.c_void_p(), ctypes.c_void_p(), b"x" * 2**21
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
cuda.cuCtxSetCurrent(context)
cuda.cuMemAlloc_v2(ctypes.byref(gpu), ctypes.c_size_t(2**21))
def upload(size):
    assert cuda.cuMemcpyHtoD_v2(gpu, host, ctypes.c_size_t(size)) == 0
upload(2**21)
"""


HAS_PYTHON_LINES = (3, 11) <= sys.version_info < (3, 13)


@pytest.mark.parametrize(
    ("first", "copies"), [("", 1), ("import atexit; atexit.register(lambda: upload(2**21)); ", 2)]
)
def test_a_python_line_is_the_site_even_in_an_exit_handler(tmp_path, first, copies):
    (tmp_path / "train.py").write_text(first + PYTHON_GUEST)
    ferry("trace", "--json", "a", *GUEST, sys.executable, "train.py")
    [found] = read("a")["trace"]["findings"]
    assert found["count"] == copies
    assert not HAS_PYTHON_LINES or found["site"].endswith("train.py:8 in upload")


@on_host
def test_python_may_end_while_a_daemon_thread_copies():
    ending = """
import sys, threading, time
copying = threading.Event()
def forever():
    cuda.cuCtxSetCurrent(context)
    upload(2**20)
    upload(2**20)
    copying.set()
    while True:
        upload(2**20)
class Lingering:
    # The delay stands for a slow shutdown, and the test passes whatever its length.
    def __del__(self, sleep=time.sleep):
        sleep(0.1)
threading.Thread(target=forever, daemon=True).start()
copying.wait()
sys.lingering = Lingering()
"""
    hostile = [
        f"LD_PRELOAD={GUESTS / 'libslow_preload.so'}",
        # Freed memory is poisoned, whichever allocator this Python uses for a thread's state.
        "PYTHONMALLOC=debug",
        "GLIBC_TUNABLES=glibc.malloc.perturb=165:glibc.malloc.tcache_count=0",
    ]
    ferry("trace", "--json", "a", *GUEST, *hostile, sys.executable, "-c", PYTHON_GUEST + ending)
    assert findings("a")["pageable-copies"][0] > 1


@on_host
def test_a_long_run_keeps_its_memory_and_its_counts():
    loop = """
def peak_after(calls):
    for _ in range(calls):
        upload(8)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
before = peak_after(101_000)
assert peak_after(30_000) - before < 512
"""
    words = ["--json", "a", "--timeline", "b", *GUEST, sys.executable, "-c", PYTHON_GUEST + loop]
    assert "only a process's first 200000 events" in ferry("trace", *words).stderr
    assert findings("a")["tiny-copies"][0] == 131_000


@on_host
def test_it_says_why_nothing_was_traced():
    ended = ferry("trace", *GUEST, "STAND_IN_HAS_SUBSCRIBER=1", DRIVER_GUEST, "once")
    assert "another profiler" in ended.stderr
    ended = ferry("trace", "echo", "ran", env={"CUDA_INJECTION64_PATH": "/other.so"})
    assert ended.stdout == "ran\n"
    assert "another profiler" in ended.stderr


def test_a_bad_output_path_stops_it_before_the_command():
    ended = ferry("trace", "--timeline", "missing/a", "echo", "ran", check=False)
    assert (ended.returncode, ended.stdout) == (1, "")


def test_the_commands_status_outlives_ferrys_own_troubles(tmp_path):
    env = NO_GPU | {"FERRY_BACKEND": "cuda"}
    assert ferry("trace", "--json", "a", "sh", "-c", "exit 7", env=env, check=False).returncode == 7
    assert read("a")["trace"]["processes"] == 0
    for status, expected in [(7, 7), (0, 1)]:
        (tmp_path / "out").mkdir()
        script = f"rmdir out; exit {status}"
        ended = ferry("trace", "--json", "out/a", "sh", "-c", script, check=False)
        assert (ended.returncode, "out/a" in ended.stderr) == (expected, True)
    ended = ferry("trace", "echo", "ran", env={"FERRY_THREADS": "many"}, check=False)
    assert (ended.returncode, ended.stdout) == (1, "")
