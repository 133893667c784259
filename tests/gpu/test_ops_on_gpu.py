from concurrent.futures import ThreadPoolExecutor

import pytest

torch = pytest.importorskip("torch")

from ops_checks import (  # noqa: E402
    LAYOUTS,
    REFERENCES,
    arguments,
    assert_right,
    check,
    check_linear,
    linear_layer,
)

import perfkit as pk  # noqa: E402
from perfkit import ops  # noqa: E402

pytestmark = pytest.mark.gpu
SHAPE = 2, 3, 1024


@pytest.mark.parametrize("name", REFERENCES)
def test_operators_take_any_layout(name):
    for layout in LAYOUTS:
        check(name, SHAPE, torch.bfloat16, "cuda", layout)
    check(name, (50, 7, 24), torch.bfloat16, "cuda", "half of each row")
    check(name, (0, 8), torch.bfloat16, "cuda")
    check(name, (2, 3, 1001), torch.float16, "cuda", "half of each row")


@pytest.mark.parametrize(("quantization", "dtype"), [("q4_k", "bfloat16"), ("q8_0", "float32")])
def test_a_linear_layer(quantization, dtype):
    check_linear(quantization, (5, 1), 50, 512, getattr(torch, dtype), "cuda")


@pytest.mark.parametrize("name", [*REFERENCES, "gguf_linear"])
def test_opcheck(name):
    given = arguments(name, SHAPE, torch.bfloat16, "cuda")
    if name == "gguf_linear":
        given = (
            given[0][0, :1, :512],
            linear_layer("q4_k", 50, 512, "cuda")[0].tiles,
            "q4_k",
            512,
            50,
        )
    given += (1e-6,) if name == "rms_norm" else ()
    assert set(torch.library.opcheck(getattr(torch.ops.perfkit, name), given).values()) == {
        "SUCCESS"
    }


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_model_gives_the_eager_one_s_bits(mode):
    layer, _ = linear_layer("q4_k", 50, 512, "cuda")
    weight = torch.nn.Parameter(torch.randn(512, dtype=torch.bfloat16, device="cuda"))

    def model(x):
        sizes = layer.in_features, layer.out_features
        wide = torch.ops.perfkit.gguf_linear(ops.rms_norm(x, weight), layer.tiles, "q4_k", *sizes)
        return ops.softmax(ops.silu_gate(*wide.chunk(2, -1)))

    compiled = torch.compile(model, fullgraph=True, mode=mode)
    with torch.no_grad():
        for _ in range(4):
            x = torch.randn(1, 512, dtype=torch.bfloat16, device="cuda")
            assert torch.equal(compiled(x), model(x))


def test_a_graph_replays_on_new_values_even_if_its_capture_was_the_first_call():
    given = arguments("softmax", (3, 40_004), torch.float16, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ops.softmax(*given)
    given[0].normal_()
    graph.replay()
    assert_right("softmax", out, given)


def test_threads_share_a_shape_and_not_their_addresses():
    def work(_):
        given = [arguments("rms_norm", SHAPE, torch.bfloat16, "cuda") for _ in range(200)]
        for out, own in [(ops.rms_norm(*each), each) for each in given]:
            assert_right("rms_norm", out, own)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_a_call_may_be_the_first_thing_that_each_of_several_short_threads_does():
    given = arguments("softmax", SHAPE, torch.bfloat16, "cuda")
    for _ in range(4):
        with ThreadPoolExecutor(1) as fresh:
            assert_right("softmax", fresh.submit(ops.softmax, *given).result(), given)


def test_mistakes_are_named():
    x, weight = arguments("rms_norm", SHAPE, torch.bfloat16, "cuda")
    with pytest.raises(pk.UsageError, match="weight must be bfloat16, as x is, not float32"):
        ops.rms_norm(x, weight.float())
    with pytest.raises(pk.UsageError, match="weight on cpu"):
        ops.rms_norm(x, weight.cpu())
    with pytest.raises(pk.UnsupportedError, match="for inference"):
        ops.rms_norm(x, weight.requires_grad_()).sum().backward()
