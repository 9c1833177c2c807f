import os
import re

import pytest
from command import ON_GPU, ferry

TEST_ALL = os.environ.get("FERRY_TEST_ALL") == "1"
GPU_ONLY = ("cupy", "jax", "numba")


def pytest_sessionstart(session):
    if ON_GPU and ferry("info", check=False).returncode != 0:
        pytest.exit("There is no GPU; FERRY_BACKEND=host runs the tests without one.", 77)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    """With FERRY_TEST_ALL=1, `pytest.importorskip` fails a test whose module is missing."""
    report = (yield).get_result()
    if report.skipped and isinstance(report.longrepr, tuple) and TEST_ALL:
        missing = re.search(r"could not import '(\w+)", str(report.longrepr[2]))
        if missing and missing[1] not in GPU_ONLY:
            report.outcome, report.longrepr = "failed", f"{missing[1]} is missing"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def needs():
    """Skips a test whose optional tool is missing, unless all are meant to be there."""

    def require(found, what):
        if not found and TEST_ALL:
            pytest.fail(f"{what} is missing")
        if not found:
            pytest.skip(f"needs {what}; scripts/install-deps extras installs it")
        return found

    return require
