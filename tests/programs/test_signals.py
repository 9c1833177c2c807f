import contextlib
import os
import pathlib
import signal
import subprocess
import sys
import time

import pytest
from command import FERRY
from guests import each_launcher


@each_launcher
@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_signals_pass_through(launcher, sent, tmp_path):
    program = f"""
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [{sent}])
print("ready", flush=True)
print(signal.sigwait([{sent}]).name, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""
    words = [FERRY, *launcher, sys.executable, "-c", program]
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True, env=env) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(sent)
        assert process.stdout.read() == sent.name + "\n"
    assert process.returncode == -signal.SIGKILL
    assert not list(tmp_path.iterdir())


def proc(process, name):
    return pathlib.Path(f"/proc/{process}/task/{process}/{name}").read_bytes()


def children_of(job):
    return [int(each) for each in proc(job, "children").split()]


def witness_of(job):
    for _ in range(1000):
        for each in children_of(job):
            if proc(each, "cmdline").startswith(b" "):
                return each
        time.sleep(0.01)
    pytest.fail("no witness has started")


@contextlib.contextmanager
def job_that_counts_terms(launcher, first=""):
    """A job as a shell starts one. It must get SIGTERM exactly once."""
    program = f"""
import os, signal
{first}
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
os.close(1)
assert signal.sigtimedwait([signal.SIGTERM], 10)
assert not signal.sigtimedwait([signal.SIGTERM], 0.3)
"""
    words = [FERRY, *launcher, sys.executable, "-c", program]
    with subprocess.Popen(words, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            assert process.stdout.read() == b""
            if launcher != ["run", "--"]:
                witness_of(process.pid)
            yield process.pid
            assert process.wait(15) == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@each_launcher
@pytest.mark.parametrize(
    "first", ["", "os.getpgrp() == os.getpid() or os.setpgrp()"], ids=["stays", "leaves"]
)
def test_a_signal_to_the_group_arrives_once_and_a_closed_output_ends(launcher, first):
    with job_that_counts_terms(launcher, first) as job:
        os.killpg(job, signal.SIGTERM)


@pytest.mark.parametrize("pattern", [b"ferry\0trace", b"sigtimedwait"])
def test_a_signal_by_command_line_arrives_once(pattern):
    with job_that_counts_terms(["trace"]) as job:
        for each in [*reversed(children_of(job)), job]:
            if pattern in proc(each, "cmdline"):
                os.kill(each, signal.SIGTERM)


def test_a_stray_signal_to_the_witness_does_not_hide_a_later_one():
    with job_that_counts_terms(["trace"]) as job:
        subprocess.run(["sh", "-c", f"kill {witness_of(job)}"], check=True)
        os.kill(job, signal.SIGTERM)


@each_launcher
def test_a_stopped_job_goes_on_when_its_first_process_is_told_to(launcher):
    with job_that_counts_terms(launcher) as job:
        os.killpg(job, signal.SIGSTOP)
        os.kill(job, signal.SIGCONT)
        os.kill(job, signal.SIGTERM)
