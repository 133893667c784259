from types import SimpleNamespace

import numpy as np
import pytest
from edge_checks import SHAPES
from late_write import LATE_WRITER, after_late_write
from numba import cuda
from toys import row

import perfkit as pk
from perfkit import catalog, driver
from perfkit.driver import check, cu, view_of
from perfkit.kernels import unary
from perfkit.selftest import false_wins

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", catalog.names())
def test_every_built_in_variant_passes_the_edge_cases(name):
    problem, variants = pk.builtin(name)
    variants.pop("torch_compile", None)  # The studies check it, and it takes long to compile.
    frame = pk.compare(problem, variants, SHAPES[name], rounds=1, warmup=0).frame
    assert frame[frame["status"] == "failed"]["reason"].tolist() == []
    assert (frame["status"] == "ok").any() and "flushed" not in set(frame["clock"])


@pytest.mark.alone
def test_kernels_that_skip_repeated_launches_fail():
    run = pk.compare(
        false_wins.roots, false_wins.skipping, [{"n": 1 << 12}, {"n": 1 << 18}], rounds=1
    )
    assert run.frame["status"].tolist() == ["ok", "failed", "failed"] * 2
    reasons = run.frame["reason"]
    assert all("already right" in reasons[i] and "remembers" in reasons[i + 1] for i in (1, 4))


@pytest.mark.alone
def test_kept_weights_are_timed_after_a_flush_and_named():
    variants = [false_wins.passed, false_wins.kept]
    run = pk.compare(false_wins.fixed_weights, variants, [{"rows": 4096, "cols": 4096}], rounds=8)
    assert run.frame["clock"].tolist() == ["graph", "flushed"]
    assert row(run).verdict != "improved" and "codes_on_card()" in repr(run)


def test_a_captured_tensor_is_kept_but_a_module_s_weights_rotate():
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(512, 512).cuda()

    def waits(x):
        return layer(x) + 0 * x[0, 0].item()

    def inputs():
        return torch.randn(4, 512, device="cuda")

    with torch.no_grad():
        alone = pk.bench([layer], inputs, rounds=1)
        run = pk.bench(
            {"module": layer, "closure": lambda x: layer(x), "waits": waits}, inputs, rounds=4
        )
    assert row(alone).clock == "graph" and "cannot rotate" not in repr(alone)
    assert run.frame[run.frame["headline"]]["clock"].tolist() == ["graph", "flushed", "host"]
    assert "layer.weight" in repr(run)


@pytest.mark.parametrize("between", [unary.tuned, unary.tuned_pdl])
def test_a_launch_without_pdl_parts_a_gemv_from_the_writer_of_its_weights(between):
    if driver.card().arch < 90:
        pytest.skip("PDL needs sm_90")
    problem, variants = pk.builtin("gemv_q4_k")
    inputs = problem.inputs(np.random.default_rng(0), n=256, k=1024)
    tiles = variants["tuned"].prepare(inputs.pop("weights"))["tiles"]
    given = {name: cuda.to_device(np.ascontiguousarray(each)) for name, each in inputs.items()}
    wanted, out, small = (cuda.to_device(np.zeros((1, 256), "f4")) for _ in range(3))
    variants["tuned_pdl"](cuda.to_device(tiles), **given, out=wanted)

    def then(written, stream):
        gemv = variants["tuned_pdl"].fn.bind(written, **given, out=out, stream=stream)
        return driver.in_sequence([between.bind(small, small, "neg", stream), gemv])

    after_late_write(tiles, then)
    # With PDL in between, the weights are read too early, which is why the rule is stated.
    assert (out.copy_to_host() == wanted.copy_to_host()).all() == (between is unary.tuned)


def foreign(array, stream):
    interface = array.__cuda_array_interface__ | {"stream": stream, "version": 3}
    return SimpleNamespace(__cuda_array_interface__=interface, array=array)


NEGATE = "__global__ void k(const float* x, float* out) { out[threadIdx.x] = -x[threadIdx.x]; }"


@pytest.mark.parametrize("gives_stream", [False, True])
@pytest.mark.parametrize("kind", ["launcher", "cuda_kernel"])
def test_a_launch_waits_for_the_stream_of_the_array_interface(kind, gives_stream):
    if driver.card().arch < 90:
        pytest.skip("the late writer needs sm_90")
    driver.context()  # This test may be the first of its process.
    theirs, ours = (int(check(cu.cuStreamCreate(1))) for _ in range(2))
    ones = cuda.to_device(np.ones(256, "f4"))
    x, out = (cuda.to_device(np.zeros(256, "f4")) for _ in range(2))
    kernel = pk.cuda_kernel(NEGATE, "k", grid=1, block=256)

    def launch(**arguments):
        return kernel(**arguments) if kind == "cuda_kernel" else unary.tuned(op="neg", **arguments)

    launch(x=x, out=out)  # Loading a kernel waits for the whole card.
    write = LATE_WRITER.over(1, view_of(ones), view_of(x), 256, 200_000_000).bind(theirs)
    driver.synchronize()
    write()
    launch(x=foreign(x, theirs), out=foreign(out, theirs), stream=ours if gives_stream else None)
    found = driver.read(view_of(out).address, 1024, ours if gives_stream else theirs)
    assert (found.view("f4") == -1).all()


def test_the_driver_tells_where_memory_lies():
    plain, pinned = driver.allocate(256), driver.allocate_pinned(256)
    managed = cuda.managed_array(64, "f4")
    pooled = int(check(cu.cuMemAllocAsync(256, 0)))
    driver.synchronize()
    addresses = [plain.address, pooled, pinned.address, managed.device_ctypes_pointer.value]
    assert list(map(driver.card_of, addresses)) == [driver.ordinal()] * 2 + [None] * 2
    assert driver.foreign_arrays._attribute("MEMPOOL_HANDLE", pooled)
    assert not any(driver.is_in_closed_pool(each, driver.context()) for each in addresses[:2])
    check(cu.cuMemFreeAsync(pooled, 0))
