"""What PyTorch does only on a GPU. test_bench.py has what it does on the CPU too."""

import os

import pytest
from torch_checks import F, alike, bench, nn, normal, outcomes, torch
from toys import python

import perfkit as pk

pytestmark = pytest.mark.gpu
MODES = ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_of_torch_compile(mode):
    def gate(x, y):
        return F.silu(x) * y

    variants = [gate, torch.compile(gate, mode=mode), pk.torch_compile(gate, mode=mode)]
    run = bench("gpu", variants, normal("gpu", 1 << 20, 1 << 20), modes=["solo", "cold"])
    assert set(run.frame["status"]) == {"ok"}, run.frame["reason"].tolist()


@pytest.mark.parametrize("mode", MODES[:2])
def test_a_compiled_module(mode):
    """The product is narrow and long, so that cuBLAS splits it and needs its workspace."""
    (model,) = alike(lambda: nn.Sequential(nn.LayerNorm(65536), nn.Linear(65536, 64)), "gpu", 1)
    run = bench("gpu", [model, torch.compile(model, mode=mode)], normal("gpu", (64, 65536)))
    assert outcomes(run) == ["ok", "ok"] and set(run.frame["mode"]) == {"cold"}
    assert run.frame["variant"].tolist() == ["Sequential", "Sequential_compiled"]


def test_triton_s_autotuner_on_a_kernel_that_works_in_place():
    pytest.importorskip("triton")
    from triton_in_place import add_to

    for size, variants in [
        (5000, [lambda t, x: t.add_(x), add_to]),
        (7000, [add_to, torch.Tensor.add_]),
    ]:
        assert outcomes(bench("gpu", variants, normal("gpu", size, size))) == ["ok", "ok"]


def test_tf32_passes_only_where_the_reference_uses_it():
    def tf32(a, b):
        setting = torch.backends.cuda.matmul
        before = setting.fp32_precision
        setting.fp32_precision = "tf32"
        try:
            return a @ b
        finally:
            setting.fp32_precision = before

    inputs = normal("gpu", (1024, 1024), (1024, 1024))
    assert "TF32" in outcomes(bench("gpu", [torch.matmul, tf32], inputs))[1]
    run = bench("gpu", [tf32, torch.matmul], inputs)
    assert outcomes(run) == ["ok", "ok"] and run.entries[0].case["unit"] == "tf32"
    run = bench("gpu", [F.conv2d], normal("gpu", (16, 64, 56, 56), (64, 64, 3, 3)))
    assert outcomes(run) == ["ok"] and run.entries[0].case["unit"] == "tf32"


def test_an_fp8_product():
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("fp8 products need sm_89")

    def inputs():
        a, b = normal("gpu", (2048, 2048), (2048, 2048), dtype=torch.float8_e4m3fn)()
        return a, b.T, torch.ones((), device="cuda")

    def scaled(a, b, scale):
        return torch._scaled_mm(a, b, scale, scale, out_dtype=torch.bfloat16)

    def reference(a, b, scale):
        return a.float() @ b.float()

    variants = [scaled, lambda a, b, scale: scaled(a, b, scale * 1.02)]
    for given in (None, reference):
        run = bench("gpu", variants, inputs, reference=given)
        assert outcomes(run)[0] == "ok" and "are wrong" in outcomes(run)[1]
    assert bench("gpu", [scaled], inputs).frame["roof"][0] == "fp8"


@pytest.mark.parametrize("setting", ["backend:cudaMallocAsync", "expandable_segments:True"])
def test_other_allocators(setting):
    story = """
from torch_checks import *
run = bench("gpu", [F.silu, lambda x: x * x.sigmoid(), F.gelu], normal("gpu", 1 << 20))
print(*run.frame["status"], *set(run.frame["mode"]), *run.frame["reason"])
"""
    done = python(story, env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": setting})
    assert done.stdout.startswith("ok ok failed cold"), done.stdout + done.stderr


@pytest.mark.alone
def test_products_stay_under_the_roofs_of_their_types():
    for dtype, roof in [(torch.float64, "fp64"), (torch.bfloat16, "bf16")]:
        run = bench("gpu", [torch.matmul], normal("gpu", (4096, 4096), (4096, 4096), dtype=dtype))
        assert run.frame["roof"][0] == roof and not run.frame["above_roof"][0]
