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
            time.sleep(0.1)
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
        children = pathlib.Path(f"/proc/{job}/task/{job}/children").read_text().split()
        for each in [*map(int, children), job]:
            if pattern in pathlib.Path(f"/proc/{each}/cmdline").read_bytes():
                os.kill(each, signal.SIGTERM)


@each_launcher
def test_a_stopped_job_goes_on_when_its_first_process_is_told_to(launcher):
    with job_that_counts_terms(launcher) as job:
        os.killpg(job, signal.SIGSTOP)
        time.sleep(0.1)
        os.kill(job, signal.SIGCONT)
        os.kill(job, signal.SIGTERM)
