import contextlib
import linecache
import re

import numpy as np
import pytest
from decode_checks import EVERY_OP
from gemv_checks import PROBLEMS
from kernel_checks import FLAT_PROBLEMS, KERNEL_VARIANTS
from toys import CARD, on_cpu, row

import perfkit as pk
from perfkit import driver
from perfkit.device import tensor_roof, utility_kernels
from perfkit.driver import Card
from perfkit.driver.views import View, placeholder
from perfkit.kernels import quant_gemv, rms_norm, silu_gate, softmax
from perfkit.lang import compiler, numba_internals
from perfkit.lang.cache import compile_kernels
from perfkit.selftest import calibration, faults, sums

ARCHS = [90, *(pytest.param(arch, marks=pytest.mark.full) for arch in (80, 120))]


def compiled(kernels, arch):
    able = [kernel for kernel in kernels if not kernel.why_not(arch)]
    compile_kernels(able, arch)
    return [kernel.artifacts[arch] for kernel in able]


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(("name", "variant_name"), KERNEL_VARIANTS)
def test_variant_compiles_into_registers(name, variant_name, arch):
    variant = pk.builtin(name)[1][variant_name]
    kernels = variant.kernels(
        **{"n": 4096} if name in FLAT_PROBLEMS else {"rows": 64, "cols": 4096}
    )
    artifacts = compiled(kernels, arch)
    assert artifacts or (variant.pdl and arch < 90)
    for artifact in artifacts:
        assert artifact.cubin.startswith(b"\x7fELF") and artifact.registers > 0
        assert artifact.spill_bytes == artifact.stack_bytes == 0
        assert ".f64" not in artifact.ptx
        assert ("griddepcontrol.wait" in artifact.ptx) == variant.pdl
        assert ".v4.b32" in artifact.ptx or not variant_name.startswith(("tuned", "wide"))


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    ("name", "dtype", "rows", "cols", "instruction"),
    [
        ("rms_norm", "bfloat16", 512, 1001, "prmt.b32"),
        ("row_max", "float16", 2**20, 13, "cp.async.cg"),
        ("softmax", "float16", 1, 2**20, "ld.shared.f32"),
    ],
)
def test_each_layout_compiles_into_registers(name, dtype, rows, cols, instruction, arch):
    kernels = pk.builtin(name)[1]["tuned"].kernels(rows=rows, cols=cols, dtype=dtype)
    artifact = compiled(kernels, arch)[-1]
    assert instruction in artifact.ptx and ".f64" not in artifact.ptx
    assert arch != 90 or artifact.stack_bytes == 0


@pytest.mark.parametrize("arch", ARCHS)
def test_other_kernels_compile_in_parallel(arch):
    others = [
        faults.scaled_exp(),
        sums.sum_pieces(False),
        calibration.spinner(),
        calibration.double_again(True),
    ]
    kernels = [*utility_kernels.kernels(arch), *tensor_roof.kernels(arch), *others]
    assert [artifact.arch for artifact in compiled(kernels, arch)] == [arch] * len(kernels)


@pytest.mark.parametrize("arch", ARCHS)
def test_looking_ahead_is_only_a_hint_so_older_cards_do_without(arch):
    (artifact,) = compiled(pk.builtin("softmax")[1]["tuned"].kernels(rows=4096, cols=4096), arch)
    assert ("cp.async.bulk.prefetch" in artifact.ptx) == (arch >= 90)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(("name", "loads"), [("silu_gate", 2), ("softmax", 1), ("row_sum", 1)])
def test_probes_keep_their_loads(name, loads, arch):
    shape = {"n": 4096} if name in FLAT_PROBLEMS else {"rows": 1, "cols": 4096}
    (artifact,) = compiled(pk.builtin(name)[1]["moves_only"].kernels(**shape), arch)
    assert artifact.ptx.count("ld.global") == loads and "st.global" in artifact.ptx


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("name", PROBLEMS)
def test_gemv_compiles_into_registers(name, arch, monkeypatch):
    monkeypatch.setattr(driver, "arch", lambda: arch)
    variants = pk.builtin(name)[1]
    chosen = [("default", 2560, 1), ("tuned", 2560, 1), ("tuned_pdl", 9216, 4)]
    if name == "gemv_q5_k":
        chosen += [
            (variant_name, 2560, 2) for variant_name in variants if "tuned" not in variant_name
        ]
    for variant_name, k, m in chosen:
        for artifact in compiled(variants[variant_name].kernels(n=4096, k=k, m=m), arch):
            assert arch != 90 or artifact.spill_bytes == artifact.stack_bytes == 0
            assert ".f64" not in artifact.ptx and ("mma.sync" in artifact.ptx) == (
                "tuned" in variant_name
            )
            assert ("ld.global.v4" in artifact.ptx) == (
                variant_name not in ("word", "read_floor", "tuned", "tuned_pdl")
            )
            if (
                variant_name == "tuned_pdl"
            ):  # Only the weights are loaded as unchanging, and only they before the wait.
                before = artifact.ptx.partition("griddepcontrol.wait")[0]
                assert before.count("ld.global") == before.count("ld.global.nc") > 0


@pytest.mark.parametrize("arch", ARCHS)
def test_quantizer_and_cut_down_kernels_compile(arch):
    kernels = [k for each in pk.builtin("quantize_q8")[1].values() for k in each.kernels(k=2560)]
    kernels += [k for probe in quant_gemv.cut_down() for k in probe.kernels(n=8, k=256)]
    assert [artifact.stack_bytes for artifact in compiled(kernels, arch)] == [0] * 6


def test_quick_inlining_changes_no_code(monkeypatch):
    (kernel,) = pk.builtin("softmax")[1]["tuned"].kernels(rows=37, cols=4099)
    quick = compiler.compile_kernel(kernel, 90)
    monkeypatch.setattr(numba_internals, "linear_time_inlining", contextlib.nullcontext)
    slow = compiler.compile_kernel(kernel, 90)
    assert len({re.sub(r"_Z\w+|smem_\d+", "", each.ptx) for each in (quick, slow)}) == 1


def test_disk_cache_serves_the_same_code_only_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("PERFKIT_CACHE", str(tmp_path))

    def fresh(copy):
        return compiled([utility_kernels.stream_bytes.__wrapped__(copy, 1)], 90)[0]

    first, again, other = fresh(True), fresh(True), fresh(False)
    assert (first.cached, again.cached, other.cached) == (False, True, False)
    assert again.cubin == first.cubin != other.cubin
    for path in (tmp_path / "kernels").iterdir():
        path.write_text(path.read_text()[:100])
    assert not fresh(True).cached


def test_variants_say_why_they_cannot_run():
    def card(arch):
        return Card(**{k: v for k, v in CARD.items() if k != "short_name"} | {"arch": arch})

    variants = pk.builtin("softmax")[1]
    assert "sm_90" in variants["tuned_pdl"].supports(card(80), rows=1, cols=8)
    assert variants["tuned"].supports(card(80), rows=2**31 + 1, cols=1) is None
    assert "blocks" in variants["three_pass"].supports(card(80), rows=2**31 + 1, cols=1)
    run = on_cpu(variants["tuned"], softmax.problem, [{"rows": 2, "cols": 3}])
    assert (row(run).status, row(run).reason) == ("skipped", "it needs a GPU")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: softmax.tuned(np.ones((2, 2), "f4"), placeholder(2, 2)), "host memory"),
        (lambda: softmax.tuned([1.0], placeholder(2, 2)), "x is a list"),
        (lambda: softmax.tuned(placeholder(2, 2, dtype="f8"), placeholder(2, 2)), "float32"),
        (
            lambda: softmax.tuned(placeholder(2, 2), placeholder(2, 3)),
            r"out must have the shape \(2, 2\)",
        ),
        (
            lambda: softmax.tuned(View(0, (2, 2), (4, 8), np.dtype("f4")), placeholder(2, 2)),
            "contiguous",
        ),
        (lambda: rms_norm.tuned(placeholder(2, 4), placeholder(3), placeholder(2, 4)), "weight"),
        (
            lambda: rms_norm.tuned(placeholder(2, 4), placeholder(4), placeholder(2, 4), "small"),
            "eps must be a number",
        ),
        (lambda: silu_gate.tuned(placeholder(4), placeholder(5), placeholder(4)), "up must have"),
        (
            lambda: silu_gate.tuned(placeholder(4), placeholder(4), placeholder(4), stream="mine"),
            "stream is a str",
        ),
    ],
)
def test_bad_arrays_get_a_clear_error(call, words):
    with pytest.raises(pk.Error, match=words):
        call()


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("NVIDIA H200", "h200"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
    ],
)
def test_short_names(name, short):
    assert Card("gpu", name, 90, 1, 1, 1).short_name == short


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(
    ("name", "shape", "marks"),
    [
        ("gemv_q8", {"rows": 4096, "cols": 4096}, {"tuned": "mma.sync"}),
        ("gemv_q4", {"rows": 4096, "cols": 4096}, {"tuned": "mma.sync"}),
        (
            "gemm_i8_dequant",
            {"m": 2048, "n": 2048, "k": 2048},
            {"shared_dp4a": "dp4a", "mma_async": "cp.async.cg", "tuned": "wgmma.mma_async"},
        ),
    ],
)
def test_products_compile_into_registers(name, shape, marks, arch, monkeypatch):
    monkeypatch.setattr(driver, "arch", lambda: arch)
    for variant_name, variant in pk.builtin(name)[1].items():
        kernels = variant.kernels(**shape) if variant.role == "kernel" else []
        for artifact in compiled(kernels, arch):
            assert arch != 90 or artifact.spill_bytes == artifact.stack_bytes == 0
            assert marks.get(variant_name, "") in artifact.ptx and ".f64" not in artifact.ptx
            assert ("griddepcontrol.wait" in artifact.ptx) == variant.pdl


@pytest.mark.parametrize("arch", ARCHS)
def test_the_decode_step_compiles_into_registers(arch):
    kernels = [
        k for name, op in EVERY_OP for k in pk.builtin(name)[1]["tuned"].kernels(op=op, n=2560)
    ]
    for variant in pk.builtin("decode_step", ["separate_pdl", "fused_chain", "one_launch"])[
        1
    ].values():
        kernels += variant.kernels(n=9216, k=2560)
    kernels += variant.kernels(n=14336, k=5120, width=5120)
    for artifact in compiled(kernels, arch):
        assert arch != 90 or artifact.spill_bytes == artifact.stack_bytes == 0
        assert ".f64" not in artifact.ptx


@pytest.mark.parametrize("arch", ARCHS)
def test_the_experts_and_the_joins_compile_into_registers(arch):
    shape = {"experts": 128, "tokens": 16, "top": 8, "hidden": 2048, "intermediate": 768}
    variants = pk.builtin("moe_layer", ["argsort", "tuned_separate"])[1].values()
    kernels = [k for variant in variants for k in variant.kernels(**shape)]
    kernels += pk.builtin("moe_layer")[1]["experts_no_decode"].kernels(**shape)
    with driver.planning_for(arch, 132):
        for tokens in (1, 256):
            kernels += pk.builtin("moe_layer")[1]["tuned"].kernels(**shape | {"tokens": tokens})
    kernels += pk.builtin("moe_group")[1]["counting"].kernels(experts=8, tokens=65536)
    joins = [k for variant in pk.builtin("all_reduce")[1].values() for k in variant.kernels()]
    artifacts = compiled(kernels + joins, arch)
    assert all(arch != 90 or each.spill_bytes == each.stack_bytes == 0 for each in artifacts)
    assert all(".sys." in each.ptx and each.registers <= 64 for each in artifacts[-2:])


def test_a_kernel_has_its_own_name_and_the_lines_of_every_file_that_it_inlines():
    (artifact,) = compiled(pk.builtin("softmax")[1]["tuned"].kernels(rows=32, cols=1024), 90)
    assert artifact.entry == "online_softmax" and b".debug_line" in artifact.cubin
    files = dict(re.findall(r'\.file\s+(\d+) "(.*)"', artifact.ptx))

    def source_of(instruction):
        before = artifact.ptx.partition(instruction)[0]
        file, line = re.findall(r"\.loc\s+(\d+) (\d+)", before)[-1]
        return linecache.getline(files[file], int(line))

    assert "ptx.exp2(" in source_of("ex2.approx") and "store_vector(" in source_of("st.global")
