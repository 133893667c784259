import pytest
from moe_checks import KERNEL_VARIANTS, all_dropped, all_to_one, check_moe, some_dropped, three_bad

import perfkit as pk
from perfkit import driver
from perfkit.lang.cache import compile_kernels

pytestmark = pytest.mark.gpu
KEYS = ("experts", "tokens", "top", "hidden", "intermediate")
SIZES = [(1, 1, 1, 64, 64), (300, 1, 3, 320, 64), (5, 37, 3, 320, 192), (30, 700, 3, 64, 64)]
RAGGED, MANY = SIZES[2], (8, 65536, 4, 64, 64)


def shape_of(name, sizes, routing="random"):
    shape = dict(zip(KEYS if name == "moe_layer" else KEYS[:4], sizes, strict=False))
    return shape | {"routing": routing} | ({} if name == "moe_layer" else {"hidden": sizes[3] + 8})


@pytest.fixture(scope="module")
def compiled_together():
    if (arch := driver.card().arch) < 80:
        pytest.skip("it needs sm_80 or later")
    shapes = [
        (name, variant_name, shape_of(name, sizes))
        for name, variant_name in KERNEL_VARIANTS
        for sizes in [*SIZES, MANY]
    ]
    kernels = [
        k
        for name, variant_name, s in shapes
        for k in pk.builtin(name)[1][variant_name].kernels(**s)
    ]
    compile_kernels(kernels, arch)


@pytest.mark.parametrize(("name", "variant_name"), KERNEL_VARIANTS)
@pytest.mark.usefixtures("compiled_together")
def test_edge_shapes(name, variant_name):
    for sizes in SIZES:
        check_moe(name, variant_name, shape_of(name, sizes))
    check_moe(name, variant_name, shape_of(name, RAGGED, "skewed"))
    for change in (all_to_one, some_dropped, all_dropped, three_bad):
        check_moe(name, variant_name, shape_of(name, RAGGED), change)
    check_moe(name, variant_name, shape_of(name, SIZES[-1]), three_bad)


def test_edge_shapes_of_large_tiles(monkeypatch):
    """On a tiny card, these tiles are large. Four warps can share only the first product's."""
    monkeypatch.setattr(driver, "processors", lambda: 1)
    shape = shape_of("moe_layer", (3, 23, 2, 320, 128))
    kernels = pk.builtin("moe_layer")[1]["tuned_unpipelined"].kernels(**shape)
    assert [kernel.threads for kernel in kernels[1:3]] == [128, 64]
    check_moe("moe_layer", "tuned_unpipelined", shape)


@pytest.mark.parametrize(
    "sizes", [(4, 31, 2, 1344, 192), (70, 9, 3, 768, 256), (2, 150, 2, 512, 512)], ids=str
)
def test_edge_shapes_of_the_pipeline(sizes, monkeypatch):
    """On a tiny card, each block takes many work items, and its pipeline wraps around."""
    if driver.arch() != 90:
        pytest.skip("it needs sm_90")
    monkeypatch.setattr(driver, "processors", lambda: 1)
    shape = shape_of("moe_layer", sizes)
    assert uses(shape, "tuned_grouped", "pipelined_experts") == 2
    for change in (len, all_to_one, some_dropped, all_dropped):
        check_moe("moe_layer", "tuned_grouped", shape, change)


@pytest.mark.parametrize("sizes", [(40, 1, 32, 320, 192), (30, 2, 3, 2624, 1088)], ids=str)
def test_edge_shapes_of_few_tokens(sizes):
    shape = shape_of("moe_layer", sizes)
    assert uses(shape, "tuned", "gemv") == 2
    for change in (len, all_to_one, some_dropped, all_dropped, three_bad):
        check_moe("moe_layer", "tuned", shape, change)


@pytest.mark.parametrize(
    "sizes", [(32, 200, 4, 2880, 2880), (128, 64, 8, 2048, 768), (1024, 900, 8, 1024, 512)], ids=str
)
def test_large_layers_take_the_pipeline(sizes):
    shape = shape_of("moe_layer", sizes)
    assert uses(shape, "tuned", "pipelined_experts") or driver.arch() != 90
    check_moe("moe_layer", "tuned", shape)


def uses(shape, variant_name, part_of_name):
    kernels = pk.builtin("moe_layer")[1][variant_name].kernels(**shape)
    return sum(part_of_name in kernel.name for kernel in kernels)


@pytest.mark.parametrize(
    ("name", "variant_name"), [each for each in KERNEL_VARIANTS if "tuned_" not in each[1]]
)
def test_65536_tokens_give_the_same_bits_twice(name, variant_name):
    first, again = (
        check_moe(name, variant_name, shape_of(name, MANY, "skewed"), some_dropped) for _ in "12"
    )
    assert all(first[key].tobytes() == again[key].tobytes() for key in first)


@pytest.mark.parametrize("name", ["moe_group", "moe_combine", "moe_layer"])
def test_every_variant_goes_into_a_graph(name):
    """So nothing returns to the host between the stages."""
    pytest.importorskip("torch")
    rows = pk.compare(*pk.builtin(name), [shape_of(name, RAGGED)], rounds=1, warmup=0).frame
    assert set(rows["status"]) == {"ok"} and set(rows["clock"]) == {"graph"}, set(rows["reason"])
