import csv
import json
import pathlib
import shutil
import socket

import pytest
from command import DATA, FERRY, ferry, on_host, read, row, run, write

pytestmark = on_host
HEALTHY = {"findings": [], "readings": []}


def csv_of(*files):
    ferry("report", *files, "--csv", "out.csv")
    with open("out.csv", newline="") as text:
        return list(csv.DictReader(text))


@pytest.mark.parametrize("stored", sorted(DATA.glob("*.json")), ids=lambda path: path.name)
def test_stored_results_open_whole(stored):
    rows = read(stored)["results"]
    for line, each in zip(csv_of(stored), rows, strict=True):
        for name, value in each.items():
            assert value == (line[name] if isinstance(value, str) else json.loads(line[name]))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_file_that_was_saved_again_reads_the_same(encoding):
    text = pathlib.Path(write("a", [row()], host="nœud-😀")).read_text()
    pathlib.Path("b").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert csv_of("b") == csv_of("a")
    assert csv_of("b")[0]["host"] == "nœud-😀"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text[:-20], "truncated"),
        (lambda text: "", "empty"),
        (lambda text: text.replace('"schema": 1', '"schema": 2'), "newer ferry"),
        (lambda text: '{"schema": 2, "results": 7}', "newer ferry"),
        (lambda text: '{"name": "other"}', "not one of ferry's"),
        (lambda text: "case,median\n", "not one of ferry's"),
        (lambda text: text.replace('"cuda"', '"opencl"'), "not one of ferry's"),
        (lambda text: '{"a":' + "[" * 64 + "]" * 64 + "}", "64 levels"),
        (lambda text: text + " " * 2**26, "64 MiB"),
        (lambda text: text.replace("50.0", '"fast"'), "/results//median"),
        (lambda text: text.replace("50.0", "-1"), "/results//median"),
        (lambda text: text.replace('"median"', '"mean"'), "result 1 lacks"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(change, cause):
    pathlib.Path("bad.json").write_text(change(pathlib.Path(write("good", [row()])).read_text()))
    pathlib.Path("out.html").write_text("old")
    for words in ["report good bad.json -o out.html", "compare good bad.json"]:
        ended = ferry(*words.split(), check=False)
        assert (ended.returncode, ended.stdout) == (1, "")
        assert "bad.json" in ended.stderr
        assert cause in ended.stderr
    assert pathlib.Path("out.html").read_text() == "old"


def test_whole_numbers_may_have_a_point():
    assert csv_of(write("a", [row(bytes=4096.0)], schema=1.0))[0]["bytes"] == "4096"


def test_an_empty_hostfile_is_refused():
    pathlib.Path("hosts").write_text("# none\n")
    assert "no host" in ferry("report", write("a", []), "--hostfile", "hosts", check=False).stderr


def test_an_input_is_never_overwritten():
    assert ferry("report", write("a", [row()]), "-o", "./a", check=False).returncode == 2
    assert read("a")["schema"] == 1


def test_names_stay_text_in_csv():
    [line] = csv_of(write("a", [row(future={"field": [1]})], host='=cmd|"x",\ny', gpu="@a"))
    assert (line["host"], line["gpu"], line["median"]) == ('\'=cmd|"x",\ny', "'@a", "50")


def test_compare_shows_only_changes_beyond_the_noise():
    def rows(factor):
        return [
            row("rate", 50 * factor),
            row("latency", 10 * factor, "us"),
            row("noisy", 50 * factor, spread=0.3),
            row("steady", 50 + factor),
        ]

    write("a", [*rows(1), row("dropped")])
    write("b", rows(0.8))
    shown = ferry("compare", "a", "b", "--csv", "c").stdout
    assert "2 of 4 rows" in shown
    lines = csv.DictReader(pathlib.Path("c").read_text().splitlines())
    assert {(line["verdict"], line["measurement"].split()[1]) for line in lines} == {
        ("worse", "rate,"),
        ("better", "latency,"),
        ("not measured", "dropped,"),
    }
    assert ferry("compare", "a", "b", "--fail-on-regression", check=False).returncode == 1
    ferry("compare", "a", "b", "--fail-on-regression", "--threshold", 25)
    write("wrong", [row("rate", verified=False)])
    assert ferry("compare", "a", "wrong", "--fail-on-regression", check=False).returncode == 1


def test_a_run_that_proves_less_is_a_regression():
    def compared(rows, **others):
        write("b", rows, **others)
        return ferry("compare", "a", "b", "--fail-on-regression", check=False)

    write("a", [row(), row("peer")], doctor=HEALTHY)
    assert compared([row()]).returncode == 0
    skipped = {"suite": "copy", "case": "peer", "direction": "up", "bytes": 2**27, "skipped": "no"}
    assert compared([row(), skipped]).returncode == 1
    assert compared([row(), row("new", verified=False)]).returncode == 1
    narrow = {"findings": [{"id": "link-width", "serious": True}], "readings": []}
    ended = compared([row()], doctor=narrow)
    assert (ended.returncode, "link-width" in ended.stdout) == (1, True)
    ferry("compare", "b", "b", "--fail-on-regression")


def test_one_gpu_is_compared_with_itself_among_several():
    machine = {"host": "node", "gpu": "H100", "device": 1}
    write("a", [row()], machine=machine)
    write("b", [row(median=5, device=0), row(device=1)], gpus=[machine | {"device": 0}, machine])
    assert "0 of 1 rows" in ferry("compare", "a", "b").stdout


def test_a_node_is_not_judged_against_itself_or_by_a_trace():
    assert "Slow" not in ferry("report", write("a", [row()]), write("b", [row(median=5)])).stdout
    write("c", [row(suite="calibration")], host="one")
    write("d", [row(median=5, suite="calibration")], host="other", build="Debug")
    shown = ferry("report", "c", "d").stdout
    assert "Slow" not in shown
    assert "Debug build" in shown


def test_a_cpu_is_never_compared_with_a_gpu():
    write("gpu", [row()], doctor=HEALTHY)
    write("cpu", [row(median=5)], backend="host")
    ended = ferry("compare", "gpu", "cpu", check=False)
    assert ended.returncode == 1
    assert "'cpu' has a CPU's figures" in ended.stderr
    shown = ferry("report", "gpu", "cpu").stdout
    assert "Slow" not in shown
    assert "a CPU's" in shown


def test_a_cluster_names_its_slow_and_missing_nodes():
    for number in range(1, 301):
        rate = {17: 25.0, 250: 12.0}.get(number, 50 + number % 3)
        gpu = "A100" if number == 250 else "H100"
        if number not in {40, 41}:
            host = f"Node{number:03}.example.org"
            write(f"{number}.json", [row(median=rate)], host, gpu, doctor=HEALTHY)
    pathlib.Path("hosts").write_text("# rack 2\r\nnode041 slots=8\r\nnode300:8\r\nspare\r\n")
    files = list(pathlib.Path().glob("*.json"))
    words = ["--hosts", "node[001-040,299],node100", "--hostfile", "hosts", "-o", "out.html"]
    headline, missing, slow = ferry("report", *files, *words).stdout.splitlines()
    assert (headline, missing) == ("Not healthy", "- Missing: node040, node041, spare.")
    assert slow.startswith("- Slow: Node017.example.org")
    assert "Node017" in pathlib.Path("out.html").read_text()


@pytest.mark.parametrize("hosts", ["", "a[2-1]", "a[", "a[x]", "a[]", "a[1-4000000000]"])
def test_a_bad_host_list_is_refused(hosts):
    assert ferry("report", write("a", []), "--hosts", hosts, check=False).returncode == 2


def test_the_verdict_follows_the_doctor():
    def headline(*findings):
        write("a", [row()], doctor={"findings": list(findings), "readings": []})
        return ferry("report", "a").stdout.splitlines()[0]

    assert headline() == "Healthy"
    assert headline({"id": "few-cpus", "serious": False}).startswith("Working")
    assert headline({"id": "link-width", "serious": True}) == "Not healthy"
    assert "not checked" in ferry("report", write("b", [row()])).stdout
    assert "Wrong bytes" in ferry("report", write("c", [row(verified=False)])).stdout


def test_each_mpi_rank_takes_its_gpu_and_writes_its_file(needs):
    launch = [needs(shutil.which("mpirun"), "Open MPI"), "--oversubscribe", "-n", 3]
    launch += ["--allow-run-as-root", "--mca", "plm_rsh_agent", "false"]
    bench = [FERRY, "bench", "latency", "--repeat", 3, "--json"]
    run(*launch, *bench, "{host}-{rank}.json")
    host = socket.gethostname()
    machines = [read(f"{host}-{rank}.json")["machine"] for rank in range(3)]
    assert [(each["rank"], each["device"]) for each in machines] == [(0, 0), (1, 1), (2, 0)]
    shown = ferry("report", *pathlib.Path().glob("*.json"), "--hosts", f"{host},absent").stdout
    assert "Missing: absent." in shown
    assert "put {rank} in the name" in run(*launch, *bench, "{host}.json", check=False).stderr


def test_a_slurm_rank_checks_its_own_gpu():
    step = {"SLURM_PROCID": "5", "SLURM_LOCALID": "1", "SLURM_STEP_NUM_TASKS": "8"}
    step["SLURM_STEP_TASKS_PER_NODE"] = "2(x4)"
    ferry("doctor", "--json", "{rank}", env=step, check=False)
    assert (read("5")["machine"]["device"], "gpus" in read("5")) == (1, False)
    ferry("trace", "--json", "t{rank}", "true", env=step)
    assert read("t5")["machine"]["device"] == 1
    ferry("doctor", "--json", "{rank}", check=False)
    assert [gpu["device"] for gpu in read("0")["gpus"]] == [0, 1]


@on_host
@pytest.mark.parametrize(
    ("launcher", "devices"),
    [
        ({"SLURM_NODEID": "0"}, [0]),
        ({"SLURM_NODEID": "1"}, [0, 1]),
        (
            {
                "SLURM_NODEID": "1",
                "RANK": "0",
                "WORLD_SIZE": "2",
                "LOCAL_RANK": "0",
                "LOCAL_SIZE": "2",
            },
            [0],
        ),
    ],
    ids=["shared node", "lone rank", "DeepSpeed under srun"],
)
def test_the_doctor_deals_the_gpus_among_the_ranks_of_its_own_node(launcher, devices):
    step = {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_STEP_NUM_TASKS": "3"}
    step["SLURM_STEP_TASKS_PER_NODE"] = "2,1"
    ferry("doctor", "--json", "{rank}", env=step | launcher, check=False)
    assert [gpu["device"] for gpu in read("0").get("gpus", [read("0")["machine"]])] == devices
