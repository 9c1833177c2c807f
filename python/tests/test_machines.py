import os
import subprocess
import sys

import pytest

WORKERS_CPUS = """
import os, pathlib, {modules}, numpy
torch.get_num_threads()  # LLVM's OpenMP binds the thread on first use, and GNU's on loading.
assert len(os.sched_getaffinity(0)) == 1
ferry.to_device(numpy.ones(1 << 24))
for task in pathlib.Path("/proc/self/task").iterdir():
    if (task / "comm").read_text() == "ferry-worker\\n":
        print(*sorted(os.sched_getaffinity(int(task.name))), sep=",")
"""


@pytest.mark.parametrize("modules", ["torch, ferry", "ferry, torch"])
def test_openmp_binding_in_pytorch_leaves_ferry_the_cpus_it_was_started_with(modules, torch):
    cpus = [str(cpu) for cpu in sorted(os.sched_getaffinity(0))]
    if len(cpus) < 2:
        pytest.skip("needs two CPUs")
    env = {"OMP_PROC_BIND": "true", "OMP_PLACES": "threads", "FERRY_THREADS": "2"}
    # The threads of OpenBLAS and of the driver may start before the binding, and their masks would
    # give the answer away.
    env |= {"OPENBLAS_NUM_THREADS": "1", "FERRY_BACKEND": "host"}
    program = [sys.executable, "-c", WORKERS_CPUS.format(modules=modules)]
    for allowed in [",".join(cpus), cpus[-1]]:
        printed = subprocess.check_output(
            ["taskset", "-c", allowed, *program], env=os.environ | env, text=True
        )
        assert printed.split() == [allowed]
