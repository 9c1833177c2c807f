"""The programs of tests/guests, on the real driver or on the stand-in."""

import re

import pytest
from command import BUILD, ON_GPU

GUESTS = BUILD / "tests/guests"
DRIVER_GUEST = GUESTS / "driver_guest"
DRIVER = {"FERRY_THREADS": "3"} | ({} if ON_GPU else {"LD_LIBRARY_PATH": str(GUESTS / "stand-in")})
LAUNCHERS = [["run", "--"], ["run", "--stats"], ["trace", "--"]]
each_launcher = pytest.mark.parametrize("launcher", LAUNCHERS, ids=" ".join)


def tally(stats):
    """The counts that `ferry run --stats` printed, by outcome."""
    return {name: int(count) for name, count in re.findall(r"^  (\w.*?)  +(\d+)  ", stats, re.M)}


def accelerated(stats):
    return sum(count for name, count in tally(stats).items() if name.startswith("accelerated"))
