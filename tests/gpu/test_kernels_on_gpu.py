import numpy as np
import pytest
from kernel_checks import FLAT_PROBLEMS, KERNEL_VARIANTS, ROW_PROBLEMS, check, check_special
from late_write import after_late_write, impatient
from numba import cuda

import perfkit as pk
from perfkit import driver
from perfkit.device import gpu
from perfkit.driver.views import view_of
from perfkit.harness.check.case import Case
from perfkit.harness.check.judge import judge
from perfkit.kernels import rms_norm, row_max, scale, softmax
from perfkit.lang import Kernel
from perfkit.lang.cache import compile_kernels
from perfkit.peers import pytorch

pytestmark = pytest.mark.gpu

FLAT_SHAPES = [{"n": n} for n in (1, 4096, 100003)]
SIZES = (37, 4099), (300, 1), (3, 200_000), (3, 2564), (33, 100), (8, 1024), (1, 4096)
ROW_SHAPES = [{"rows": rows, "cols": cols} for rows, cols in SIZES]


def shapes_of(name):
    return FLAT_SHAPES if name in FLAT_PROBLEMS else ROW_SHAPES


def runnable(name, variant):
    if reason := pk.builtin(name)[1][variant].supports(driver.card(), **shapes_of(name)[0]):
        pytest.skip(reason)


@pytest.fixture(scope="module", autouse=True)
def compiled_together():
    wanted = (
        pk.builtin(name)[1][variant].kernels(**s)
        for name, variant in KERNEL_VARIANTS
        for s in shapes_of(name)
    )
    arch = driver.card().arch
    compile_kernels([k for kernels in wanted for k in kernels if not k.why_not(arch)], arch)


@pytest.mark.parametrize(("name", "variant"), KERNEL_VARIANTS)
def test_edge_shapes(name, variant):
    runnable(name, variant)
    for shape in shapes_of(name):
        check(name, variant, shape)
    check(
        name, variant, {"n": 4096} if name in FLAT_PROBLEMS else {"rows": 5, "cols": 4100}, skew=1
    )


@pytest.mark.parametrize(
    ("name", "variant"), [pair for pair in KERNEL_VARIANTS if "tuned" in pair[1]]
)
def test_edge_shapes_of_long_jobs(name, variant):
    runnable(name, variant)
    flat = [{"n": n} for n in (2**20 + 5, 2**22 + 5)]
    for shape in flat if name in FLAT_PROBLEMS else [{"rows": 1100, "cols": 4100}]:
        check(name, variant, shape)


@pytest.mark.parametrize(
    ("name", "variant"), [pair for pair in KERNEL_VARIANTS if pair[0] != "scale"]
)
def test_special_values_as_pytorch_gives_them(name, variant):
    torch = pytest.importorskip("torch")
    runnable(name, variant)

    # PyTorch on the CPU is the reference, because its GPU rms_norm disagrees with itself: beside an
    # infinity it gives zeros in an aligned row, as the CPU does, and NaN in a ragged one.
    def reference(**inputs):
        tensors = {k: torch.tensor(v) for k, v in inputs.items() if isinstance(v, np.ndarray)}
        return pytorch.FUNCTIONS[name](**inputs | tensors).numpy()

    for cols in (100, 1028, 4099, 200_000) if name in ROW_PROBLEMS else (0,):
        check_special(name, variant, cols, reference)


@pytest.mark.parametrize("launch", [scale.dispatcher, scale.prebound])
@pytest.mark.parametrize("skew", [0, 1])
def test_scale_is_exact(launch, skew):
    x, factor = np.random.default_rng(0).standard_normal(100003, dtype="f4"), np.float32(1.7)
    out = cuda.to_device(np.zeros_like(x))
    launch(x=cuda.to_device(x)[skew:], factor=factor, out=out[skew:])
    assert (out.copy_to_host() == np.r_[np.zeros(skew), x[skew:] * factor]).all()


def test_kernels_take_any_library_s_arrays_and_work_in_place():
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    x = np.random.default_rng(0).standard_normal((8, 1024), dtype="f4")
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.tensor(x).cuda()
        softmax.tuned(tensor, tensor)
        np.testing.assert_allclose(tensor.cpu().numpy(), softmax.reference(x), rtol=1e-5)
    with cupy.cuda.Stream(non_blocking=True):
        array = cupy.array(x)
        softmax.tuned(array, array)
        np.testing.assert_allclose(array.get(), softmax.reference(x), rtol=1e-5)


def test_a_lone_row_is_normed_in_place():
    x, weight = np.random.default_rng(0).standard_normal((2, 1, 8192), dtype="f4")
    array = cuda.to_device(x)
    rms_norm.tuned(array, cuda.to_device(weight[0]), array)
    np.testing.assert_allclose(array.copy_to_host(), rms_norm.reference(x, weight, 1e-6), 1e-5)


@pytest.mark.parametrize(
    "name", [name for name, variant in KERNEL_VARIANTS if variant == "tuned_pdl"]
)
def test_pdl_variant_waits_for_the_launch_that_writes_its_input(name):
    runnable(name, "tuned_pdl")
    problem, variants = pk.builtin(name)
    for shape in shapes_of(name)[-4:]:
        case = Case(problem, shape, seed=0)
        for late, values in case.arrays.items():
            arrays = {key: cuda.to_device(array.copy()) for key, array in case.arrays.items()}
            out = cuda.device_array(case.outputs["out"].shape, "f4")

            def then(array, stream, given=case.inputs | arrays | {"out": out}, late=late):
                return variants["tuned_pdl"].fn.bind(**given | {late: array}, stream=stream)

            after_late_write(values.copy(), then)
            assert judge(case, {"out": out.copy_to_host()}, problem.tolerance)["error_ratio"] <= 1


def test_a_pdl_kernel_that_does_not_wait_would_be_seen():
    runnable("softmax", "tuned_pdl")
    out, reader = cuda.device_array(32, "f4"), Kernel(impatient, 32, pdl=True)
    after_late_write(
        np.ones(32, "f4"), lambda x, s: reader.over(1, view_of(x), view_of(out)).bind(s)
    )
    assert not out.copy_to_host().any()


def repeated(pattern, times):
    """A device array of `pattern` over and over, and the jobs that compare the repeats."""
    array = cuda.device_array((times * len(pattern), *pattern.shape[1:]), "f4")
    first = view_of(array).address
    driver.write(first, np.ascontiguousarray(pattern))
    jobs = [(first + at * pattern.nbytes, first, pattern.nbytes) for at in range(1, times)]
    gpu.current().copy(jobs)
    return array, jobs


@pytest.mark.full
@pytest.mark.parametrize(("name", "variant"), KERNEL_VARIANTS)
def test_more_than_two_to_the_31_elements(name, variant):
    """The input repeats with an odd period, so an index that wraps breaks the output's period."""
    runnable(name, variant)
    if driver.card().memory_bytes < 32e9:
        pytest.skip("needs 32 GB")
    problem, variants = pk.builtin(name)
    shapes = [{"n": 4_100_012}] if name in FLAT_PROBLEMS else [{"rows": 1001, "cols": 4096}]
    shapes += (
        [{"rows": 4_100_001, "cols": 1}] if name in ROW_PROBLEMS and variant == "tuned" else []
    )
    for shape in shapes:
        case = Case(problem, shape, seed=0)
        arrays = {k: repeated(v, 1 if k == "weight" else 525)[0] for k, v in case.arrays.items()}
        out, jobs = repeated(np.full(case.outputs["out"].shape, np.nan, "f4"), 525)
        assert max(array.size for array in arrays.values()) > 2**31
        variants[variant](**case.inputs | arrays, out=out)
        assert set(gpu.current().differences(jobs)) == {-1}
        last = out[len(out) // 525 * 524 :].copy_to_host()
        assert judge(case, {"out": last}, problem.tolerance)["error_ratio"] <= 1
        del arrays, out
        cuda.current_context().memory_manager.deallocations.clear()


@pytest.mark.full
def test_one_row_of_more_than_two_to_the_31_columns():
    x, _ = repeated(np.zeros(4_100_012, "f4"), 525)
    driver.write(view_of(x).address + 4 * (x.size - 2), np.array([7], "f4"))
    out = cuda.device_array(1, "f4")
    row_max.tuned(x.reshape(1, x.size), out)
    assert out.copy_to_host()[0] == 7
