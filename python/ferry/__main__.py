"""Hands over to the `ferry` command, which the wheel keeps beside its libraries."""

import os
import signal
import sys


def main() -> None:
    # Python ignores these, and a command under `ferry run` would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    os.execv(os.path.join(os.path.dirname(__file__), "bin", "ferry"), ["ferry", *sys.argv[1:]])


if __name__ == "__main__":
    main()
