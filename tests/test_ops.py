"""What perfkit.ops does without a GPU. The simulator's and the GPU's tests launch it."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")

import perfkit as pk  # noqa: E402
from perfkit import ops  # noqa: E402
from perfkit.kernels import rms_norm  # noqa: E402
from perfkit.lang import Launch  # noqa: E402
from perfkit.ops import plans  # noqa: E402

ROWS = np.zeros((16, 144), np.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.softmax(torch.ones(2, 3)), "on one GPU, and got x on cpu"),
        (lambda: ops.rms_norm(torch.ones(2, 3), None), "needs a weight"),
        (lambda: ops.GGUFLinear(ROWS, "q4_0"), "Unknown quantization 'q4_0'"),
        (lambda: ops.GGUFLinear(ROWS, "Q5_K"), "whole 176-byte blocks"),
        (lambda: ops.GGUFLinear(ROWS, "q4_k", torch.ones(3)), r"bias must have the shape \(16,\)"),
        (lambda: ops.GGUFLinear(ROWS, "q4_k")(torch.ones(2, 128)), r"the shape \(\.\.\., 256\)"),
        (lambda: ops.GGUFLinear(ROWS, "q4_k")(torch.ones(256).double()), "not torch.float64"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(pk.UsageError, match=message):
        call()


def test_a_model_traces_as_one_graph_with_the_right_shapes():
    layer = ops.GGUFLinear(torch.from_numpy(ROWS), "q4_k").to("meta")

    def model(x, weight):
        gate, up = layer(ops.rms_norm(x, weight)).chunk(2, -1)
        return ops.softmax(ops.silu_gate(gate, up) + ops.gelu_gate(gate, up))

    given = [torch.empty(shape, dtype=torch.float16, device="meta") for shape in ((3, 5, 256), 256)]
    out = torch.compile(model, fullgraph=True, backend="eager")(*given)
    assert (out.shape, out.dtype) == ((3, 5, 8), torch.float16)


def test_a_plan_knows_which_arguments_are_addresses(monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(Launch, "bind_cells", lambda self, cells, stream: [print])
    card = torch.device("cuda", 0)
    matrix, weight = (
        ((4, 64), (64, 1), torch.float16, card, 0),
        ((64,), (1,), torch.float16, card, 2),
    )
    (step,) = plans._plan(rms_norm.tuned, (matrix, weight, matrix), (1e-6,), 0)
    assert step.pointers == [(0, 0, 0), (1, 2, 0), (2, 1, 0)]
    assert list(step.arguments[5:7]) == [4, 64]
