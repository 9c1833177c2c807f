import pathlib
import re
import shutil
import sys

import pytest
from command import BUILD, FERRY, NO_GPU, ON_GPU, ferry, on_gpu, on_host, run
from guests import DRIVER, DRIVER_GUEST, GUESTS, accelerated, each_launcher, tally

FRAMEWORKS = pathlib.Path(__file__).parent / "frameworks.py"
GUEST_SKIPS = 77
OTHER_HOOKS = re.compile(
    r"cuGetProcAddress|cuCtxDestroy|cuMemcpy(HtoD|DtoH|2D|2DUnaligned|3D)?(Async)?(_|$)"
)


def notes(output):
    return [int(line.rpartition(" ")[2]) for line in output.splitlines()]


def seen_without_ferry(*command, env=DRIVER):
    ended = run(*command, env=env, check=False)
    if ended.returncode == GUEST_SKIPS:
        pytest.skip(ended.stdout)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def unnoticed(*command, env=DRIVER, noting=None):
    """Runs a guest with and without ferry, and returns the statistics."""
    expected = seen_without_ferry(*command, env=env)
    ended = ferry("run", "--stats", "--", *command, env=env)
    assert ended.stdout == expected
    assert noting is None or notes(expected) == noting
    return ended.stderr


@pytest.mark.parametrize(
    ("scenario", "copies", "passed_on"),
    [
        ("entries", 14, "under 1 MiB up, or 2 MiB down"),
        ("rows", 4, None),
        ("requests", 12, "a CUDA array, a volume, or arguments in doubt"),
        ("thresholds", 4, "under 1 MiB up, or 2 MiB down"),
        ("ordering", 6, None),
        ("gates", 2, "the driver may queue it without waiting"),
        ("errors", 2, "a CUDA array, a volume, or arguments in doubt"),
        ("capture", 1, "a stream is being captured"),
        ("contexts", 14, None),
        ("green", 2, "a green context, or not the current one"),
        ("foreign", 2, "a green context, or not the current one"),
        ("crowd", 8, "four other contexts on this GPU are served already"),
        ("threads", 12, None),
        ("writes", 8, None),
        ("children", 6, None),
        ("quiet", 0, "pinned already"),
    ],
)
def test_a_driver_program_cannot_tell(scenario, copies, passed_on):
    stats = unnoticed(DRIVER_GUEST, scenario)
    assert accelerated(stats) == copies, stats
    assert passed_on is None or f"passed on: {passed_on}" in tally(stats)


@on_host
def test_a_gpu_that_shares_the_page_tables_keeps_its_dense_copies():
    stats = unnoticed(DRIVER_GUEST, "ordering", env=DRIVER | {"STAND_IN_SHARES_PAGE_TABLES": "1"})
    assert accelerated(stats) == 0
    assert tally(stats)["passed on: this GPU copies pageable memory at full speed"] >= 6


def test_a_capture_survives_another_threads_copy():
    assert accelerated(unnoticed(DRIVER_GUEST, "captures")) >= 2


def test_a_capture_takes_only_the_copies_that_came_after_it():
    # Not compared with the driver, whose waiting threads go on in any order.
    ended = ferry("run", "--stats", DRIVER_GUEST, "late-capture", env=DRIVER)
    assert (notes(ended.stdout), accelerated(ended.stderr)) == ([7, 7, 0], 4)
    assert tally(ended.stderr)["passed on: a stream is being captured"] == 1


def test_a_waiting_copy_holds_back_no_other_stream():
    # Not compared with the real driver, which does hold back the legacy stream.
    ended = ferry("run", "--stats", DRIVER_GUEST, "waiting-copy", env=DRIVER)
    assert (notes(ended.stdout), accelerated(ended.stderr)) == ([1, 1], 4)


def test_a_waiting_copy_holds_back_no_value_write():
    assert accelerated(unnoticed(DRIVER_GUEST, "value-write", noting=[1])) == 2


def test_a_copy_does_not_wait_for_calls_that_may_be_waiting_for_it():
    # The last copy shares the waiting call's stream, so the real driver holds it back.
    stats = unnoticed(DRIVER_GUEST, "waiting-calls", noting=[1, 1, 0 if ON_GPU else 1])
    assert (accelerated(stats), tally(stats)["passed on: another thread's call is under way"]) == (
        2,
        2,
    )


@on_gpu
def test_every_work_call_waits_for_a_copy_and_then_does_the_same():
    expected = seen_without_ferry(DRIVER_GUEST, "work-calls")
    ended = ferry("run", "--stats", DRIVER_GUEST, "work-calls", env=DRIVER)
    assert ended.stdout == expected
    assert set(re.findall(r"is held back: (\d)", expected)) == {"1"}
    refused = re.findall(r"^(\w+?)(?:_ptsz)? returns: [1-9]", expected, re.M)
    assert set(refused) == {"cuMemBatchDecompressAsync"}
    raced = re.findall(r"^(\w+) returns", expected, re.M)
    assert accelerated(ended.stderr) == len(raced)
    exports = run("nm", "-D", "--defined-only", BUILD / "lib/ferry/libferry-preload.so").stdout
    hooked = re.findall(r" (cu\w+)$", exports, re.M)
    assert set(raced) == {name for name in hooked if not OTHER_HOOKS.match(name)}


@on_host
def test_a_constructor_may_copy_while_another_thread_starts_the_engine():
    # The deadlock needs an hwloc with plug-ins, which Open MPI brings.
    launcher = ["timeout", "60", FERRY, "run", "--stats"]
    assert accelerated(run(*launcher, DRIVER_GUEST, "constructor", env=DRIVER).stderr) >= 1


@on_host
def test_a_cancelled_thread_ends_after_its_copy():
    assert accelerated(ferry("run", "--stats", DRIVER_GUEST, "cancelled", env=DRIVER).stderr) == 1


@on_gpu
def test_a_static_runtime_program_cannot_tell():
    stats = unnoticed(GUESTS / "runtime_guest", "copies", "legacy", "reset", "copies")
    assert accelerated(stats) == 24, stats


@on_gpu
def test_the_runtimes_work_waits_for_another_threads_copy():
    assert accelerated(unnoticed(GUESTS / "runtime_guest", "writes")) >= 8


@on_gpu
def test_a_frameworks_kernels_wait_for_another_threads_copy():
    pytest.importorskip("torch")
    assert accelerated(unnoticed(sys.executable, FRAMEWORKS, "torch_threads")) > 0


@on_gpu
@pytest.mark.parametrize("framework", ["torch", "cupy", "jax"])
def test_a_framework_gives_the_same_bits(framework):
    pytest.importorskip(framework)
    stats = unnoticed(sys.executable, FRAMEWORKS, framework)
    print(stats)
    assert tally(stats)
    assert framework != "torch" or accelerated(stats) > 0


def test_copies_survive_a_tiny_pinned_budget():
    assert (
        accelerated(unnoticed(DRIVER_GUEST, "rows", env=DRIVER | {"FERRY_PINNED_LIMIT": "1"})) == 4
    )


def test_another_preloaded_library_keeps_working():
    env = DRIVER | {"LD_PRELOAD": str(GUESTS / "libother_preload.so")}
    assert accelerated(unnoticed(DRIVER_GUEST, "once", "parent", env=env)) == 2
    seen = ferry("run", DRIVER_GUEST, "once", "parent", env=env).stdout
    assert (seen.count("saw an upload"), seen.count("saw getppid")) == (1, 1)


@on_host
def test_a_driver_outside_the_global_scope_and_a_nested_run():
    program = (
        f"import ctypes; ctypes.CDLL('libcuda.so.1'); import os; os.system('{DRIVER_GUEST} once')"
    )
    assert accelerated(unnoticed(FERRY, "run", sys.executable, "-c", program)) == 2


@on_host
def test_it_works_from_a_path_with_a_space():
    shutil.copytree(BUILD / "lib/ferry", "my tools/lib/ferry")
    shutil.copytree(BUILD / "bin", "my tools/bin")
    ended = run("my tools/bin/ferry", "run", "--stats", DRIVER_GUEST, "once", env=DRIVER)
    assert accelerated(ended.stderr) == 2


def test_a_program_without_cuda_gets_no_thread_and_no_other_library():
    def loaded(*launcher):
        maps = run(*launcher, "cat", "/proc/self/maps").stdout
        return {line.rpartition("/")[2] for line in maps.splitlines() if ".so" in line}

    assert loaded(FERRY, "run") - loaded() == {"libferry-preload.so"}
    status = ferry("run", "cat", "/proc/self/status").stdout
    assert "Threads:\t1\n" in status


@each_launcher
def test_arguments_streams_and_status_pass_through(launcher):
    script = 'printf "[%s]" "$@"; cat; echo oops >&2; exit 7'
    words = ["sh", "-c", script, "sh", "", "a b", "--stats", "--", "--help"]
    ended = ferry(*launcher, *words, input="in", env=NO_GPU, check=False)
    assert (ended.returncode, ended.stdout) == (7, "[][a b][--stats][--][--help]in")
    assert ended.stderr.startswith("oops\n")


def test_a_program_that_probes_for_the_driver_finds_none():
    program = """
import ctypes
for library in [ctypes.CDLL(None), ctypes.CDLL("", handle=0)]:
    assert not hasattr(library, "cuGetProcAddress_v2")
"""
    ferry("run", sys.executable, "-c", program)


@on_host
def test_a_program_that_probes_for_a_newer_driver_finds_none():
    program = """
import ctypes
driver = ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
for library in [driver, ctypes.CDLL(None), ctypes.CDLL("", handle=0)]:
    assert hasattr(library, "cuMemsetD8Async")
    assert not hasattr(library, "cuMemcpyBatchAsync_v2")
"""
    ferry("run", sys.executable, "-c", program, env=DRIVER)


@each_launcher
def test_a_command_that_cannot_start(launcher):
    pathlib.Path("text").write_text("")
    for command, status in [("no-such-command", 127), ("./text", 126), ("/", 126)]:
        ended = ferry(*launcher, command, check=False)
        assert ended.returncode == status
        assert ended.stderr.count("\n") == 1
        assert f"cannot run '{command}'" in ended.stderr


def test_a_bad_setting_is_reported_before_the_command_runs():
    ended = ferry("run", "echo", "ran", env={"FERRY_THREADS": "many"}, check=False)
    assert (ended.returncode, ended.stdout) == (1, "")
    assert "FERRY_THREADS" in ended.stderr
