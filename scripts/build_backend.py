"""The backend that pip builds ferry with: scikit-build-core's, and nvcc from PyPI if there is none.

pyproject.toml cannot make a requirement depend on the machine, so these hooks do.
"""

import importlib.metadata
import os
import pathlib
import shutil

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

REQUIREMENTS = pathlib.Path(__file__).with_name("cuda-requirements.txt")


def _has_nvcc():
    toolkit = os.environ.get("CUDA_PATH", "/usr/local/cuda")
    return "CUDACXX" in os.environ or shutil.which("nvcc") or shutil.which(f"{toolkit}/bin/nvcc")


def _missing_toolkit():
    return [] if _has_nvcc() else REQUIREMENTS.read_text().split()


def _provide_nvcc():
    """Points CMake at the toolkit that `_missing_toolkit` asked pip for."""
    if _has_nvcc():
        return
    try:
        package = importlib.metadata.distribution("nvidia-cuda-nvcc")
    except importlib.metadata.PackageNotFoundError:
        raise SystemExit(
            "ferry: there is no nvcc, and pip installs one only for an isolated build; "
            "leave out --no-build-isolation, or set CUDACXX to an nvcc"
        ) from None
    toolkit = pathlib.Path(package.locate_file("nvidia/cu13"))
    # NVIDIA's wheels lack two names that nvcc and CMake look for.
    for name, target in [("lib64", "lib"), ("lib/libcudart.so", "libcudart.so.13")]:
        if not (toolkit / name).exists():
            (toolkit / name).symlink_to(target)
    os.environ["CUDACXX"] = str(toolkit / "bin/nvcc")


def get_requires_for_build_wheel(config_settings=None):
    return build.get_requires_for_build_wheel(config_settings) + _missing_toolkit()


def get_requires_for_build_editable(config_settings=None):
    return build.get_requires_for_build_editable(config_settings) + _missing_toolkit()


def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    _provide_nvcc()
    return build.build_wheel(wheel_directory, config_settings, metadata_directory)


def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    _provide_nvcc()
    return build.build_editable(wheel_directory, config_settings, metadata_directory)
