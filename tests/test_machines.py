"""Other machines than this one: laptops, old cards and drivers, shared cards, and containers."""

import re
import sys
import tomllib
from types import SimpleNamespace

import pytest
from edge_checks import SHAPES
from packaging.requirements import Requirement
from toys import CARD, ROOT, add, doubling, made_up, on_cpu, python, row

import perfkit as pk
from perfkit import catalog, driver
from perfkit.cli import main
from perfkit.device import gpu, host_memory, tensor_roof, utility_kernels
from perfkit.driver import Card, contexts, nvml
from perfkit.lang import compiler
from perfkit.lang.cache import compile_kernels
from perfkit.project import recordings


def card(**changes):
    return Card(**{key: value for key, value in CARD.items() if key != "short_name"} | changes)


def required(system, machine, *extras):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    texts = project["dependencies"] + [
        text for extra in extras for text in project["optional-dependencies"][extra]
    ]
    facts = {"sys_platform": system, "platform_machine": machine}
    found = map(Requirement, texts)
    return {each.name for each in found if not each.marker or each.marker.evaluate(facts)}


def test_only_linux_needs_cuda_and_only_x86_nvbench():
    for system in ("darwin", "win32"):
        names = required(system, "arm64", "dev", "cu13", "peers")
        assert not [name for name in names if re.search("cu(da|pti|py)|nvidia|triton", name)]
    assert required("linux", "x86_64", "peers") - required("linux", "aarch64", "peers") == {
        "cuda-bench"
    }


# This takes from Python what macOS or Windows lacks, once the libraries have looked for it.
LAPTOP = """
import os, signal, sys
import filelock, joblib, papermill, pandas, psutil
joblib.cpu_count()
for name in ("cuda", "numba_cuda", "cupti", "pynvml", "fcntl", "resource"):
    sys.modules[name] = None
for name in [name for name in sys.modules if name.startswith("cuda.")]:
    del sys.modules[name]
del os.sched_getaffinity, os.sysconf, signal.alarm, signal.SIGALRM, signal.SIGPIPE
sys.platform = "darwin"
"""


def test_a_laptop_can_show_diff_replay_and_measure(tmp_path):
    recording = str(ROOT / "data/h200/all_reduce.jsonl")
    done = python(f"""{LAPTOP}
from perfkit.cli import main
from toys import add, on_cpu
assert on_cpu([add], isolate=True).frame["status"].tolist() == ["ok"]
os.chdir({str(tmp_path)!r})
assert main(["show", {recording!r}]) == 0
assert main(["diff", {recording!r}, {recording!r}, "--html", "diff.html"]) == 0
assert main(["report", "all_reduce"]) == 0
assert main(["doctor"]) == 0
""")
    assert done.returncode == 0, done.stderr
    assert "CUDA packages are not installed" in done.stdout and "none on this system" in done.stdout
    assert (tmp_path / "reports/h200/all_reduce.html").exists()


@pytest.mark.parametrize(
    ("version", "bindings", "archs", "words"),
    [
        (13000, 13000, [90], None),
        (13000, 12090, [75], None),
        (12040, 12090, [70, 80], None),
        (12040, 13000, [80], r"driver is too old: it is for CUDA 12\.4.*perfkit\[cu12\]"),
        (11080, 12090, [80], "driver is too old: it is for CUDA 11.8, and perfkit needs CUDA 12"),
        (12040, 12090, [70], "the Test Card is too old: it is sm_70, and perfkit needs sm_75"),
    ],
)
def test_a_card_or_driver_that_is_too_old_is_named(version, bindings, archs, words, monkeypatch):
    fake = SimpleNamespace(
        CUDA_VERSION=bindings,
        cuInit=lambda flags: (0,),
        cuDeviceGetCount=lambda: (0, len(archs)),
        cuDriverGetVersion=lambda: (0, version),
    )
    monkeypatch.setattr(contexts, "cu", fake)
    monkeypatch.setattr(contexts, "_card", lambda number: card(arch=archs[number]))
    reason = contexts.why_no_gpu.__wrapped__()
    assert re.search(words, reason) if words else reason is None


def test_with_a_card_that_is_too_old_a_report_replays(tmp_path, monkeypatch, capsys, no_gpu):
    monkeypatch.setattr(driver, "why_no_gpu", lambda: driver.why_too_old(card(arch=70)))
    monkeypatch.chdir(tmp_path)
    assert main(["report", "all_reduce"]) == 0
    assert "Nothing was measured on a GPU (the Test Card is too old" in capsys.readouterr().out


def on_turing(name):
    """The kernels of a problem's variants that say that they can run on sm_75, by variant."""
    shape = SHAPES[name][0]
    with driver.planning_for(75, 40):
        return {
            variant.name: variant.kernels(**shape)
            for variant in pk.builtin(name)[1].values()
            if variant.kernels and not variant.supports(card(arch=75), **shape)
        }


@pytest.mark.parametrize("name", ["softmax", "row_max", "norm", "unary", "glu", "quantize_q8"])
def test_kernels_that_take_maxima_serve_sm_75(name):
    found = on_turing(name)
    assert set(found) == {
        each for each, v in pk.builtin(name)[1].items() if v.kernels and not v.pdl
    }
    compile_kernels(list(found.values())[-2 if "moves_only" in found else -1], 75)


@pytest.mark.full
@pytest.mark.parametrize("name", sorted(set(catalog.names()) - {"all_reduce"}))
def test_whatever_says_that_it_serves_sm_75_compiles_for_it(name):
    kernels = [kernel for own in on_turing(name).values() for kernel in own]
    kernels += [*utility_kernels.kernels(75), *tensor_roof.kernels(75)]
    compile_kernels(kernels, 75)
    assert {kernel.artifacts[75].arch for kernel in kernels} == {75}


@pytest.mark.parametrize(("role", "status"), [("peer", "skipped"), ("kernel", "failed")])
def test_a_peer_without_a_kernel_for_the_card_is_skipped(role, status):
    def bfloat16_product(x):
        raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasGemmEx`")

    assert row(on_cpu([add, pk.Variant(bfloat16_product, role=role)])).status == status


def test_a_linker_older_than_nvvm_gets_the_command_that_mends_it(tmp_path, monkeypatch, capsys):
    assemble = compiler._assemble

    def as_if_newer(ptx, target):
        return assemble(re.sub(r"\.version \S+", ".version 9.9", ptx), target)

    monkeypatch.chdir(tmp_path)
    assert main(["doctor"]) == 0 and "compiled for sm_" in capsys.readouterr().out
    monkeypatch.setattr(compiler, "_assemble", as_if_newer)
    assert main(["doctor"]) == 1
    told = capsys.readouterr().out
    assert re.search(r"BROKEN.*Run: pip install 'nvidia-[\w-]+==1\d\.\d+\.\*'", told)
    assert "recording " not in told  # The built-in ones are not this folder's.


def test_cards_of_one_name_but_other_memory_get_folders_of_their_own(tmp_path):
    def a100(gib, name="NVIDIA A100-SXM4-40GB"):
        return card(name=name, memory_bytes=int(gib * 2**30))

    assert recordings.folder_of(a100(79.2), tmp_path) == "a100"
    run = made_up({1: {"a": 1.0}})
    run.start["card"] = CARD | {"memory_bytes": int(39.4 * 2**30)}
    for folder in ("a100", "a100mig1g"):
        run.save(tmp_path / f"data/{folder}/study.jsonl")
    (tmp_path / "data/a100/damaged.jsonl").write_text("{")
    assert recordings.folder_of(a100(39.6), tmp_path) == "a100"
    assert recordings.folder_of(a100(79.2, "NVIDIA A100-SXM4-80GB"), tmp_path) == "a100-79gb"
    sliced = a100(9.5, "NVIDIA A100-SXM4-80GB MIG 1g.10gb")
    assert recordings.folder_of(sliced, tmp_path) == "a100mig1g-10gb"
    assert recordings.folder_of(card(name="NVIDIA H200", memory_bytes=140 << 30), ROOT) == "h200"


@pytest.mark.parametrize(("arch", "is_lower_bound"), [(90, False), (100, True)])
def test_blackwell_s_tensor_roof_is_a_lower_bound_that_flags_nothing(arch, is_lower_bound):
    records = made_up({1: {"a": 10.0}}).records
    records[0] |= {"card": CARD | {"arch": arch}}
    for record in records:
        if record["record"] == "roof" and record["name"] == "fp32":
            record["name"] = "bf16"
        if record["record"] in ("sweep", "case"):
            record |= {"unit": "bf16", "flops": 2 * 10**8}
    run = pk.Run(records)
    assert row(run).roof_share == pytest.approx(2, rel=0.1)
    assert row(run).above_roof != is_lower_bound == run.roofs["lower_bound"]["bf16"]
    assert ("only a lower bound" in repr(run)) == is_lower_bound
    assert ("above the measured roof" in repr(run)) != is_lower_bound


@pytest.mark.parametrize(
    ("name", "mps", "seen", "reason"),
    [
        ("NVIDIA H100", 0, {"others": 0}, None),
        ("NVIDIA H100 MIG 1g.10gb", 0, {"others": 0}, "it is a MIG slice"),
        ("NVIDIA H100", 1, {"others": 0}, "it is shared through MPS"),
        ("NVIDIA H100", 0, {}, "NVML does not list its processes here"),
    ],
)
def test_a_report_says_where_other_users_cannot_be_seen(name, mps, seen, reason, monkeypatch):
    monkeypatch.setattr(driver, "attribute", lambda name: mps)
    monkeypatch.setattr(driver, "bus_id", lambda: "")
    monkeypatch.setattr(nvml, "conditions", lambda bus_id: seen)
    device = object.__new__(gpu.Gpu)
    device.card = card(name=name)
    monkeypatch.setattr("perfkit.device.cpu.Cpu.conditions", lambda self: device.conditions())
    told = " ".join(repr(on_cpu([add])).split())
    assert f"gone unnoticed, since {reason}" in told if reason else "unnoticed" not in told


@pytest.mark.parametrize(
    ("memberships", "folder", "version"),
    [
        ("0::/slurm/job_1/step_0\n", "slurm/job_1", host_memory.VERSION_2),
        ("0::/\n", "", host_memory.VERSION_2),
        ("5:cpu,cpuacct:/\n4:memory:/docker/abc\n", "memory", host_memory.VERSION_1),
    ],
)
def test_a_shape_beyond_a_cgroup_s_limit_is_refused(
    memberships, folder, version, tmp_path, monkeypatch
):
    def limited(group, limit):
        group.mkdir(parents=True, exist_ok=True)
        (group / version.limit).write_text(f"{limit}\n")
        (group / version.usage).write_text("300000000\n")
        (group / "memory.stat").write_text(f"anon 5\n{version.reclaimable} 100000000\n")

    limited(tmp_path / folder, 600_000_000)
    limited(tmp_path / "slurm/job_1/step_0", "max")
    (tmp_path / "memberships").write_text(memberships)
    monkeypatch.setattr(host_memory, "MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(host_memory, "MOUNT", tmp_path)
    assert host_memory.host_free_bytes() == 400_000_000
    with pytest.raises(pk.UsageError, match="n=50000000 of 'doubling' is too large"):
        on_cpu([add], doubling, [{"n": 50_000_000}])


def test_doctor_needs_no_cuda_on_a_laptop_but_does_on_linux(tmp_path):
    code = f"{LAPTOP}\nsys.platform = {sys.platform!r}; os.chdir({str(tmp_path)!r})\n"
    done = python(code + "from perfkit.cli import main; sys.exit(main(['doctor']))")
    assert done.returncode == 1 and "BROKEN" in done.stdout
