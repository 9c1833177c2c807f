import os

import pytest
from command import ON_GPU, ferry


def pytest_sessionstart(session):
    if ON_GPU and ferry("info", check=False).returncode != 0:
        pytest.exit("There is no GPU; FERRY_BACKEND=host runs the tests without one.", 77)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def needs():
    """Skips a test whose optional tool is missing, unless all are meant to be there."""

    def require(found, what):
        if not found and os.environ.get("FERRY_TEST_ALL") == "1":
            pytest.fail(f"{what} is missing")
        if not found:
            pytest.skip(f"needs {what}; scripts/install-deps extras installs it")
        return found

    return require
