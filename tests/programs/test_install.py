"""The installed prefix, after a move, from other projects and from the docs' own code."""

import importlib.util
import pathlib
import re
import shutil
import sys

import pytest
from command import BUILD, ON_GPU, on_host, run

SOURCE = pathlib.Path(__file__).parents[2]
PAGES = [SOURCE / "README.md", *sorted(SOURCE.glob("docs/*.md"))]


def code_in(language, but=None):
    pattern = rf"^```{language}\n(.*?)^```"
    texts = [page.read_text() for page in PAGES if page.name != but]
    return [block for text in texts for block in re.findall(pattern, text, re.M | re.S)]


def cached(name):
    return re.search(rf"^{name}:\w+=(.*)", (BUILD / "CMakeCache.txt").read_text(), re.M)[1]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", BUILD, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def build_project(prefix, source, *options):
    toolkit = pathlib.Path(cached("CMAKE_CUDA_COMPILER"))
    places = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCUDAToolkit_ROOT={toolkit.parents[1]}"]
    run("cmake", "-S", source, "-B", "build", *places, f"-DCMAKE_CUDA_COMPILER={toolkit}", *options)
    run("cmake", "--build", "build")


@on_host
def test_the_command_works(prefix):
    assert "ferry" in run(prefix / "bin/ferry", "bench", "--size", "1M", "--repeat", 1).stdout
    assert f"{prefix}/" in run(prefix / "bin/ferry", "run", "printenv", "LD_PRELOAD").stdout


@on_host
def test_the_docs_cmake_builds_a_project_without_nvcc(prefix):
    [lines] = [block for block in code_in("cmake") if "find_package" in block]
    start = "cmake_minimum_required(VERSION 3.25)\nproject(app CXX)\nadd_executable(app app.cpp)\n"
    pathlib.Path("CMakeLists.txt").write_text(start + lines)
    shutil.copy(SOURCE / "examples/round_trip.cpp", "app.cpp")
    build_project(prefix, ".")
    assert run("build/app").stdout == "7 1007 ... 999007\n"


@on_host
def test_a_project_with_nvcc_builds_and_cannot_index_device_memory(prefix):
    build_project(prefix, SOURCE / "tests/package", "-DWITH_NVCC=ON")
    run("build/consumer")
    refused = run("cmake", "--build", "build", "--target", "host_indexes_device", check=False)
    assert "host code cannot index device memory" in refused.stdout + refused.stderr


@on_host
def test_the_docs_cpp_builds_with_pkg_config_and_runs(prefix, needs):
    headers = ["ferry/ferry.hpp", "cstdint", "iostream", "vector"]
    blocks = [re.sub(r"^#include.*", "", block, flags=re.M) for block in code_in("cpp")]
    assert len(blocks) >= 5
    text = "".join(f"#include <{header}>\n" for header in headers)
    text += "int main() {\n" + "".join(f"{{\n{block}}}\n" for block in blocks) + "}\n"
    pathlib.Path("docs.cpp").write_text(text)
    [description] = prefix.glob("lib*/**/ferry.pc")
    tool = needs(shutil.which("pkg-config"), "pkg-config")
    flags = run(tool, "--cflags", "--libs", description).stdout.split()
    path = f"-Wl,-rpath,{description.parents[1]}"
    run(cached("CMAKE_CXX_COMPILER"), "-std=c++20", "docs.cpp", *flags, path)
    run("./a.out")


# The recipes need a model, and have their own tests among those of the package.
@pytest.mark.parametrize(
    "block", code_in("python", but="recipes.md"), ids=lambda block: block.split("\n")[2][:40]
)
def test_the_docs_python_runs(block):
    if "torch" not in block or (ON_GPU and importlib.util.find_spec("torch")):
        run(sys.executable, "-c", block, env={"PYTHONPATH": str(BUILD / "python")})
    assert compile(block, "docs", "exec")


def configure_ferry(*options):
    """Returns what CMake printed. It builds nothing."""
    compilers = [
        f"-DCMAKE_{name}_COMPILER={cached(f'CMAKE_{name}_COMPILER')}" for name in ["CXX", "CUDA"]
    ]
    return run(
        "env", "-u", "CUDAARCHS", "cmake", "-S", SOURCE, "-B", "build", *compilers, *options
    ).stdout


@on_host
def test_a_default_build_has_machine_code_for_every_gpu_of_its_toolkit():
    configure_ferry()
    commands = pathlib.Path("build/compile_commands.json").read_text()
    built = {int(number) for number in re.findall(r"\bsm_(\d+)", commands)}
    known = re.findall(r"sm_(\d+)", run(cached("CMAKE_CUDA_COMPILER"), "--list-gpu-code").stdout)
    assert "90" in known
    only_in_jetsons = {101, 110}
    for gpu in set(map(int, known)) - only_in_jetsons:
        assert any(code // 10 == gpu // 10 and code <= gpu for code in built), gpu


@on_host
def test_a_local_build_has_the_code_for_the_gpus_that_are_there(monkeypatch):
    tool = pathlib.Path("nvidia-smi")
    tool.touch(0o755)
    monkeypatch.setenv("PATH", str(pathlib.Path.cwd()), prepend=":")

    def targets_for(answer, local="ON"):
        tool.write_text(f"#!/bin/sh\n{answer}\n")
        configure_ferry(f"-DFERRY_LOCAL_GPUS={local}")
        commands = pathlib.Path("build/compile_commands.json").read_text()
        return set(
            re.findall(r"(?:sm|compute)_\d+\b", " ".join(re.findall(r",code=\S+", commands)))
        )

    assert targets_for("echo 9.0") == {"sm_90"}
    assert targets_for("echo 8.6; echo 8.9; echo 7.5") == {"sm_75", "sm_80"}
    assert targets_for("echo 99.0") == {"compute_90"}
    no_driver = "echo 'NVML library version: 580.15'; exit 18"
    assert targets_for(no_driver) in ({"compute_50"}, {"compute_75"})
    assert targets_for("echo 9.0", local="OFF") >= {"sm_75", "sm_80", "sm_90", "compute_90"}


@on_host
@pytest.mark.parametrize("goals", ["bench", "", "install", "bench install", "test"])
def test_only_make_bench_builds_for_the_local_gpus_alone(goals):
    commands = run("make", "-n", "-C", SOURCE, *goals.split(), env={"MAKEFLAGS": ""}).stdout
    assert re.findall(r"FERRY_LOCAL_GPUS=(\w+)", commands) == ["ON" if goals == "bench" else "OFF"]


@on_host
@pytest.mark.parametrize("too_old", [False, True])
def test_a_library_is_fetched_only_if_it_is_older_than_the_docs_say(too_old):
    page = (SOURCE / "docs/installation.md").read_text()
    oldest = dict(re.findall(r"^\| ([\w-]+) \| (\d[\d.]+) \|", page, re.M))
    packages = {
        "fmt": ("fmt", "fmt::fmt"),
        "nlohmann-json": ("nlohmann_json", "nlohmann_json::nlohmann_json"),
        "CLI11": ("CLI11", "CLI11::CLI11"),
        "GoogleTest": ("GTest", "GTest::gtest"),
    }
    assert oldest.keys() == {*packages, "hwloc"}
    # One folder stands in for both the system's libraries and the fetched ones.
    root = pathlib.Path("root").resolve()
    files = {"src/format.cc": "", "googletest/src/gtest-all.cc": "", "include/hwloc.h": ""}
    for library, version in oldest.items():
        *first, last = version.split(".")
        installed = ".".join([*first, str(int(last) - too_old)])
        if library == "hwloc":
            files["include/hwloc/autogen/config.h"] = f'#define HWLOC_VERSION "{installed}"\n'
            continue
        package, target = packages[library]
        config = f"lib/cmake/{package}/{package}Config"
        files[f"{config}.cmake"] = f"add_library({target} INTERFACE IMPORTED)\n"
        files[f"{config}Version.cmake"] = (
            f"set(PACKAGE_VERSION {installed})\n"
            "if(PACKAGE_VERSION VERSION_GREATER_EQUAL PACKAGE_FIND_VERSION)\n"
            "  set(PACKAGE_VERSION_COMPATIBLE TRUE)\n"
            "endif()\n"
        )
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    names = ["cli11", "fmt", "gtest", "hwloc", "json"]
    printed = configure_ferry(
        f"-DCMAKE_FIND_ROOT_PATH={root}",
        f"-DCMAKE_PREFIX_PATH={root}",
        "-DCMAKE_FIND_ROOT_PATH_MODE_PACKAGE=ONLY",
        f"-DHWLOC_LIBRARY={root}/libhwloc.so",
        *(f"-DFETCHCONTENT_SOURCE_DIR_FERRY_{name.upper()}={root}" for name in names),
    )
    assert sorted(re.findall(r"ferry: (\w+) .* fetched", printed)) == (names if too_old else [])


@on_host
def test_the_docs_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"[^[]\]\(([^)#]+)", page.read_text()):
            assert target.startswith("https:") or (page.parent / target).exists(), (page, target)


@on_host
def test_only_what_the_headers_declare_is_exported():
    declared = "".join(header.read_text() for header in SOURCE.glob("include/**/*.hpp"))
    names = run("nm", "-DCj", "--defined-only", BUILD / "lib/libferry.so").stdout.splitlines()
    assert len(names) > 50
    for name in names:
        path = re.fullmatch(r"(?:[\w ]+ for )?ferry::([\w:~]+).*", name)
        assert path, name
        assert all(re.search(rf"{part}\b", declared) for part in path[1].split("::")), name
