import pytest

torch = pytest.importorskip("torch")

from ops_checks import LAYOUTS, REFERENCES, arguments, assert_right, check, check_linear  # noqa: E402

import perfkit as pk  # noqa: E402
from perfkit import ops  # noqa: E402


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["rms_norm", "softmax", "silu_gate"])
def test_operators_take_any_layout(name, layout):
    check(name, (2, 2, 12), torch.bfloat16, "cpu", layout)


@pytest.mark.parametrize("shape", [(9,), (0, 8), (3, 0)])
@pytest.mark.parametrize("name", REFERENCES)
def test_operators_take_vectors_and_empty_tensors(name, shape):
    check(name, shape, torch.float16, "cpu")


def test_a_linear_layer_takes_more_rows_than_one_launch_does():
    check_linear("q4_k", (5, 1), 16, 256, torch.bfloat16, "cpu")


def test_an_operator_passes_opcheck():
    given = arguments("silu_gate", (2, 8), torch.float32, "cpu")
    assert set(torch.library.opcheck(torch.ops.perfkit.silu_gate, given).values()) == {"SUCCESS"}


@pytest.mark.parametrize("compiled", [False, True])
def test_only_a_backward_pass_that_runs_is_refused(compiled):
    x, weight = arguments("rms_norm", (2, 8), torch.float32, "cpu")
    call = torch.compile(ops.rms_norm, fullgraph=True, backend="aot_eager", disable=not compiled)
    out = call(x, torch.nn.Parameter(weight))
    assert_right("rms_norm", out, (x, weight))
    with pytest.raises(pk.UnsupportedError, match="perfkit::rms_norm is for inference"):
        out.sum().backward()
