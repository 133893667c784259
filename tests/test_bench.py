"""`pk.bench` and PyTorch problems. Each test runs on the CPU, and on a GPU where there is one."""

import copy
import dataclasses
import math
import re

import ml_dtypes
import numpy as np
import pytest
from torch_checks import PLACES, Block, F, alike, bench, nn, normal, outcomes, torch

import perfkit as pk
from perfkit import arrays
from perfkit.harness.check import staging
from perfkit.selftest import precision


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def case(run):
    return run.entries[0].case


def silu(x):
    return x * torch.sigmoid(x)


def test_functions_are_judged_against_the_first(device):
    def inputs(rows, cols, dtype):
        return torch.randn(rows, cols, dtype=dtype, device=PLACES[device])

    shapes = [{"rows": 8, "cols": 100, "dtype": dtype} for dtype in (torch.bfloat16, torch.float)]
    run = bench(device, [silu, F.silu, F.gelu], inputs, shapes)
    assert run.frame["shape"][0] == "rows=8 cols=100 dtype=bfloat16"
    assert run.frame["variant"][:3].tolist() == ["silu", "silu_2", "gelu"]
    assert run.frame["status"].tolist() == ["ok", "ok", "failed"] * 2
    assert run.frame["bytes"].tolist() == [3200] * 3 + [6400] * 3
    assert "Warning" not in run.section.verdict().text and "single draw" not in str(run)


def test_every_function_gets_a_shape_s_types_and_tuples_as_they_are(device):
    def inputs(size, dtype):
        return torch.randn(size, dtype=dtype)

    def supports(size, dtype):
        return size == (2, 3) and dtype == torch.float16

    shapes = [{"size": (2, 3), "dtype": dtype} for dtype in (torch.float16, torch.float32)]
    run = bench(
        device,
        [silu, pk.Variant(F.silu, supports=supports)],
        inputs,
        shapes,
        bytes=lambda size, dtype: math.prod(size) * dtype.itemsize,
        explain=pk.Explain(variants=[], shapes={"dtype": torch.float16}),
    )
    assert run.frame["shape"][0] == "size=2x3 dtype=float16"
    assert run.frame["status"].tolist() == ["ok", "ok", "ok", "skipped"]
    assert run.frame["bytes"].tolist() == [12, 12, 24, 24]


def test_inputs_are_seeded_and_drawn_twice_and_the_user_s_generator_is_left_alone(device):
    def draws(seed):
        seen = []
        inputs = lambda: seen.append(torch.randn(9, device=PLACES[device])) or seen[-1]  # noqa: E731
        bench(device, [torch.exp], inputs, seed=seed)
        return [float(each[0]) for each in seen[:2]]

    state = torch.get_rng_state()
    first = draws(0)
    assert first == draws(0) != draws(1) and first[0] != first[1]
    assert state.equal(torch.get_rng_state())


def test_ready_tensors_stay_as_they_were_and_are_called_a_single_draw(device):
    (x,) = normal(device, (4, 50))()
    before = x.clone()
    run = bench(device, [torch.Tensor.relu_, lambda x: x.clamp_(min=0)], (x,))
    assert outcomes(run) == ["ok", "ok"] and x.equal(before)
    assert run.frame["shape"][0] == "arg0=4x50" and "cannot see a remembered answer" in str(run)


def test_a_remembered_answer_fails(device):
    answers = []

    def remembering(x):
        answers.append(answers[0] if answers else silu(x))
        return answers[0].clone()

    assert "repeats its last" in outcomes(bench(device, [silu, remembering], normal(device, 99)))[1]


@pytest.mark.parametrize(
    "pack",
    [
        lambda a, b: (a, b),
        lambda a, b: {"x": a, "sum": b},
        lambda a, b: [None, (a, {"deep": b})],
        dataclasses.make_dataclass("Result", ["a", "b"]),
    ],
    ids=["tuple", "dict", "nested", "dataclass"],
)
def test_every_part_of_a_result_is_judged(device, pack):
    variants = {
        "right": lambda x: pack(x + 1, x.sum()),
        "again": lambda x: pack(1 + x, x.flip(0).sum()),
        "wrong": lambda x: pack(x + 1, x[1:].sum()),
        "short": lambda x: x + 1,
    }
    right, again, wrong, short = outcomes(bench(device, variants, normal(device, 64)))
    assert right == again == "ok" and "1 of 1 elements" in wrong and "1 results" in short


def test_arguments_may_be_scalars_lists_types_strided_or_the_same_tensor(device):
    def inputs():
        x, y = normal(device, (6, 40), (40,))()
        return x, x, [x.T[::2], y.expand(3, 40)], 0.5, None, torch.float32, y[0], y[:0]

    def fn(x, same, parts, factor, nothing, dtype, scalar, empty):
        assert x is same and nothing is None and scalar.ndim == 0 and not len(empty)
        assert [part.stride() for part in parts] == [(2, 40), (0, 1)]
        return (parts[0].sum() + parts[1] * factor * scalar).to(dtype)

    run = bench(device, [fn], inputs)
    assert outcomes(run) == ["ok"] and case(run)["precision"] == "float64"


def test_a_variant_that_writes_into_an_input_or_past_it_fails(device):
    def past(x):
        address = torch.tensor([x.data_ptr() + x.nbytes])
        from perfkit.harness.devices import find_device

        find_device(device).copy([(int(address), x.data_ptr(), 4)])
        return silu(x)

    variants = [silu, lambda x: F.silu(x, inplace=True), past]
    _, inside, outside = outcomes(bench(device, variants, normal(device, 64)))
    assert "wrote into input 'x'" in inside and "1 past its end" in outside


def test_an_argument_that_the_reference_changes_is_an_output(device):
    def eager(x, residual):
        residual += x
        return residual * 2

    calls = []

    def autotuned(x, residual):
        for _ in range(1 if calls else 5):
            residual += x
        calls.append(None)
        return residual + residual

    def forgetful(x, residual):
        return (residual + x) * 2

    run = bench(device, [eager, autotuned, forgetful], normal(device, 99, 99), modes="batched")
    assert outcomes(run)[:2] == ["ok", "ok"] and "of 'residual' are wrong" in outcomes(run)[2]
    assert case(run)["bytes"] == 4 * 99 * 4


def test_forward_and_backward(device):
    class WrongSlope(torch.autograd.Function):
        forward = staticmethod(lambda ctx, y: y.tanh())
        backward = staticmethod(lambda ctx, grad: grad)

    def step(x, w, activation=torch.tanh):
        loss = activation(x @ w).square().sum()
        loss.backward()
        return loss

    variants = {"a": step, "b": step, "c": lambda x, w: step(x, w, WrongSlope.apply)}
    run = bench(device, variants, normal(device, (8, 16), (16, 32), grad=True))
    assert outcomes(run)[:2] == ["ok", "ok"] and "'x.grad' are wrong" in outcomes(run)[2]
    assert case(run)["flops"] == 3 * 2 * 8 * 16 * 32 and case(run)["precision"] == "float64"
    assert set(run.frame["clock"]) <= {"host" if device == "cpu" else "graph", ""}


def test_gradients_may_be_returned_too(device):
    def by_backward(x):
        x.sin().sum().backward()
        return x.grad

    variants = [by_backward, lambda x: torch.autograd.grad(x.sin().sum(), x)[0], torch.cos]
    assert outcomes(bench(device, variants, normal(device, 50, grad=True))) == ["ok"] * 3


# Modules

MODULES = {
    "linear": (lambda: nn.Linear(32, 48), (8, 32)),
    "convolution": (lambda: nn.Conv2d(32, 32, 3), (4, 32, 16, 16)),
    "batch norm": (lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)), (4, 3, 9, 9)),
    "spectral norm": (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(9, 9)), (4, 9)),
    "LSTM": (lambda: nn.LSTM(16, 32, 2), (10, 4, 16)),
    "transformer": (Block, (2, 32, 64)),
}


@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", MODULES)
def test_a_module_passes_against_its_copy_and_is_left_as_it_was(device, name, dtype):
    make, shape = MODULES[name]
    if name == "LSTM" and dtype == torch.bfloat16:
        dtype = torch.float16  # PyTorch does not flatten bfloat16 weights for cuDNN.
    modules = alike(lambda: make().to(dtype), device)
    before = copy.deepcopy(modules[1].state_dict())
    run = bench(device, modules, normal(device, shape, dtype=dtype))
    assert outcomes(run) == ["ok", "ok"] and case(run)["precision"] == "float64"
    for module in modules:
        after = module.state_dict()
        assert module.training and all(after[key].equal(before[key]) for key in before)


def test_weights_rotate_are_guarded_and_count_as_bytes(device):
    addresses = set()

    class Noting(nn.Linear):
        def forward(self, x):
            addresses.add(self.weight.data_ptr())
            return super().forward(x)

    class Scribbling(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            self.bias.data[3] = 0
            return y

    modules = [alike(lambda c=c: c(10, 20), device)[0] for c in (nn.Linear, Noting, Scribbling)]
    run = bench(device, modules, normal(device, (5, 10)))
    assert outcomes(run)[1] == "ok" and "into input 'self.bias', first at [3]" in outcomes(run)[2]
    assert modules[1].weight.data_ptr() not in addresses and modules[2].bias[3] != 0
    assert len(addresses) >= (64 if device == "gpu" else 4)
    assert (case(run)["bytes"], case(run)["flops"]) == (4 * (50 + 200 + 20 + 100), 2000)


def test_state_is_restored_however_it_is_updated(device):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))
            self.register_buffer("total", torch.zeros(7))
            self.step = nn.Parameter(torch.ones(7))

        def forward(self, x):
            self.calls += 1
            self.total = self.total + x
            self.step.data *= 2
            return self.total * self.calls * self.step

    modules = alike(Counting, device)
    run = bench(device, modules, normal(device, 7), modes=["batched", "warm"])
    assert set(run.frame["status"]) == {"ok"}
    assert [float(sum(m.state_dict().values()).sum()) for m in modules] == [7, 7]


def test_a_module_s_own_backward_pass_gives_its_gradients(device):
    class Training(nn.Linear):
        factor = 1

        def forward(self, x):
            (super().forward(x).square().sum() * self.factor).backward()

    modules = alike(lambda: Training(6, 7), device, 3)
    modules[2].factor = 2
    found = outcomes(bench(device, modules, normal(device, (5, 6))))
    assert found[:2] == ["ok", "ok"] and "'weight.grad' are wrong" in found[2]
    assert modules[0].weight.grad is None


def test_different_weights_and_modes_are_named(device):
    first, evaluating = alike(lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), device)
    other = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).to(PLACES[device])
    found = outcomes(bench(device, [first, other, evaluating.eval()], normal(device, (16, 8))))
    assert "different weights than the reference, first in '0.weight'" in found[1]
    assert "training mode" in found[2] and "different weights" not in found[2]


def test_a_random_reference_is_named(device):
    with pytest.raises(pk.UsageError, match=r"is random, as dropout.*eval"):
        bench(device, [nn.Dropout(0.1)], normal(device, 500))
    model = nn.Sequential(nn.Dropout(0.1), nn.Tanh()).eval()
    assert outcomes(bench(device, [model, torch.tanh], normal(device, 500))) == ["ok", "ok"]


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_modules_run_without_autograd_too(device, context):
    modules = alike(lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), device)
    with context():
        run = bench(device, modules, normal(device, (16, 8)))
    assert outcomes(run) == ["ok", "ok"] and case(run)["precision"] == "float64"
    assert case(run)["flops"] == 2 * 16 * 8 * 8


def settings_of_torch():
    cuda = torch.backends.cuda
    return [
        torch.get_default_dtype(),
        torch.get_default_device().type,
        torch.is_inference_mode_enabled(),
        *((torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in ("cpu", "cuda")),
        (cuda.flash_sdp_enabled(), cuda.math_sdp_enabled()),
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        torch.backends.cudnn.deterministic,
    ]


@pytest.fixture
def unusual_settings():
    def switch(is_on):
        torch.set_default_dtype(torch.bfloat16 if is_on else torch.float32)
        torch.backends.cudnn.deterministic = is_on
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = not is_on

    switch(True)
    yield
    switch(False)


def test_a_child_measures_under_the_settings_of_its_parent(device, unusual_settings):
    math_only = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    autocast = torch.autocast(PLACES[device], torch.float16)
    with torch.device(PLACES[device]), torch.inference_mode(), autocast, math_only:
        wanted = settings_of_torch()

        def checks(x):
            assert settings_of_torch() == wanted
            return x.neg()

        run = bench(device, [checks], lambda: torch.randn(1000), reference=torch.neg, isolate=True)
    assert outcomes(run) == ["ok"] and case(run)["bytes"] == 4000


def test_isolation_takes_modules_along(device):
    run = bench(
        device, alike(lambda: nn.Linear(4, 4), device, 1), lambda: torch.randn(3, 4), isolate=True
    )
    assert outcomes(run) == ["ok"]


# The reference


def test_the_reference_runs_in_float64_whatever_it_makes_or_captures(device):
    captured = torch.full([3], 1 / 3, device=PLACES[device])
    seen = []

    def reference(x):
        made = [
            x.float(),
            x.to(torch.bfloat16),
            x.half(),
            torch.ones(3, device=x.device),
            torch.ones(3, dtype=torch.float32, device=x.device),
            torch.arange(3, device=x.device) / 3,
            x.softmax(0, dtype=torch.float32),
            x.type_as(captured),
            torch.dot(captured, x.float()),
        ]
        seen.append({each.dtype for each in made})
        return x * 2

    bench(device, [lambda x: x + x], normal(device, 3, dtype=torch.bfloat16), reference=reference)
    assert {torch.float64} in seen and torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize(
    ("widest", "said"),
    [(4, "float32, because in float64 it raises TypeError"), (2, "bfloat16, because in float64")],
)
def test_otherwise_it_runs_in_the_widest_type_that_it_can(device, widest, said):
    def picky(x):
        if x.itemsize > widest:
            raise TypeError("too wide")
        return x.softmax(-1)

    inputs = normal(device, (4, 64), dtype=torch.bfloat16)
    run = bench(device, [picky, lambda x: x.exp() / x.exp().sum(-1, True), torch.sigmoid], inputs)
    assert [each[:6] for each in outcomes(run)] == ["ok", "ok", "failed"]
    assert f"the reference of picky ran in {said}" in str(run)


def test_a_reference_that_misreads_float64_does_not_excuse_everything(device):
    def extension(x):
        return x * 2 if x.itemsize == 4 else x.flip(0) * 1e6

    run = bench(device, [extension, lambda x: x * 2.01], normal(device, 300))
    assert outcomes(run)[0] == "ok" != outcomes(run)[1] and "quite another answer" in str(run)


@pytest.mark.parametrize("wide", [torch.float32, torch.float64], ids=str)
def test_a_separate_reference_need_not_cast_back(device, wide):
    inputs = normal(device, (40, 64), (64, 48), dtype=torch.bfloat16)
    variants = [torch.matmul, lambda a, b: a[:, 1:] @ b[1:]]
    run = bench(device, variants, inputs, reference=lambda a, b: a.to(wide) @ b.to(wide))
    assert outcomes(run)[0] == "ok" and "are wrong" in outcomes(run)[1]


AWKWARD = {
    "ties": lambda x: (x / 64 + 1).argmax(-1),
    "overflow": lambda x: (x.half() * 300).square().sqrt(),
    "mask": lambda x: x.masked_fill(x < 0, torch.finfo(x.dtype).min),
    "long sum": lambda x: sum(x.flatten()[:300].abs()),
    "cancellation": lambda x: (x - x.mean(-1, True)).sum(-1),
    "shape from data": lambda x: x[x / 64 + 1 > 1],
}


@pytest.mark.parametrize("name", AWKWARD)
def test_a_reference_passes_against_itself(device, name):
    run = bench(device, [AWKWARD[name]], normal(device, (64, 200), dtype=torch.bfloat16))
    assert outcomes(run) == ["ok"]


def test_a_mask_does_not_loosen_its_row(device):
    def masked(x, factor=1.0):
        return (x * factor).masked_fill(x < 0, -1e9)

    inputs = normal(device, (8, 64), dtype=torch.bfloat16)
    assert "are wrong" in outcomes(bench(device, [masked, lambda x: masked(x, 1.2)], inputs))[1]


def pruned_softmax(x):
    weights = (2 * x).softmax(-1)
    return weights * (weights > weights.amax(-1, True) / 100)


def tanh_gelu(x):
    return x / 2 * (1 + torch.tanh(0.7978846 * (x + 0.044715 * x**3)))


def plain_layer_norm(x):
    centred = x - x.mean(-1, True)
    return centred * centred.square().mean(-1, True).add(1e-5).rsqrt()


# Each has a reference, an honest variant that rounds at every step, and one that is wrong only by
# less than the rounding of its row's largest value.
SMALL_VALUES = {
    "softmax": (
        lambda x: (2 * x).softmax(-1),
        lambda x: (2 * x).exp() / (2 * x).exp().sum(-1, True),
        pruned_softmax,
    ),
    "leaky_relu": (F.leaky_relu, lambda x: x.maximum(x / 100), F.relu),
    "gelu": (
        lambda x: F.gelu(x, approximate="tanh"),
        tanh_gelu,
        lambda x: F.gelu(x, approximate="tanh") + 0.02,
    ),
    "layer_norm": (
        lambda x: F.layer_norm(x + 0.02, x.shape[1:]),
        lambda x: plain_layer_norm(x + 0.02),
        lambda x: F.rms_norm(x + 0.02, x.shape[1:]),
    ),
}


@pytest.mark.parametrize("name", SMALL_VALUES)
def test_a_row_s_large_values_do_not_excuse_its_small_ones(device, name):
    inputs = normal(device, (8, 32000), dtype=torch.bfloat16)
    reference, honest, wrong = outcomes(bench(device, SMALL_VALUES[name], inputs))
    assert reference == honest == "ok" and "are wrong" in wrong


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_attention_s_backward_pass(device, dtype):
    def step(attention, **settings):
        return lambda q, k, v, upstream: attention(q, k, v, **settings).backward(upstream.detach())

    variants = [
        step(precision.attention),
        step(F.scaled_dot_product_attention, is_causal=True),
        step(precision.attention, dropped_key=100),
    ]
    inputs = normal(device, *[(2, 4, 256, 128)] * 4, dtype=dtype, grad=True)
    eager, fused, wrong = outcomes(bench(device, variants, inputs))
    assert eager == fused == "ok" and "are wrong" in wrong


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_widening_keeps_the_default_eps_of_rms_norm(device, dtype):
    def with_eps(eps):
        return lambda x: F.rms_norm(x / 1000, [64], eps=eps)

    variants = [with_eps(None), with_eps(torch.finfo(dtype).eps), with_eps(3e-7)]
    _, same, other = outcomes(bench(device, variants, normal(device, (16, 64), dtype=dtype)))
    assert same == "ok" and "are wrong" in other


def test_the_advised_tolerance_is_not_inflated_by_a_mask(device):
    def masked(factor):
        return lambda x: (x * factor).masked_fill(x < 0, -1e9)

    inputs = normal(device, (8, 64))
    reason = outcomes(bench(device, [masked(1), masked(1.01)], inputs))[1]
    rtol, atol = re.search(r"gross.*Tolerance\(rtol=(\S+), atol=(\S+)\) would", reason).groups()
    advised = pk.Tolerance(float(rtol), float(atol))
    found = outcomes(bench(device, [masked(1), masked(1.01), masked(0)], inputs, tolerance=advised))
    assert found[1] == "ok" != found[2]


def test_gradients_that_cannot_be_judged_get_a_warning(device):
    (model,) = alike(lambda: nn.Linear(32, 8, bias=False), device, 1)

    def step(x):
        model.zero_grad()
        (loss := model(x).square().mean()).backward()
        return loss

    for fn, warns in [(step, True), (lambda x: (step(x), model.weight.grad), False)]:
        run = bench(device, [fn], normal(device, (4, 32)))
        assert outcomes(run) == ["ok"] and ("leaves gradients" in str(run)) == warns


def test_a_counter_that_is_not_restored_is_named(device):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.position = 0

        def forward(self, x):
            self.position += 1
            return x * self.position

    assert "attribute 'position'" in outcomes(bench(device, [Counting()], normal(device, 9)))[0]


def test_a_random_variant_leaves_the_user_s_generator_alone(device):
    state = torch.cuda.get_rng_state if device == "gpu" else torch.get_rng_state
    before = state()
    assert outcomes(bench(device, [torch.clone, F.dropout], normal(device, 99)))[1] != "ok"
    assert state().equal(before)


def test_a_reference_of_nothing_but_nan_is_refused(device):
    with pytest.raises(pk.UsageError, match="only NaN"):
        bench(device, [lambda x: (-x.exp()).log()], normal(device, 99))


def test_the_default_parts_honest_kernels_from_wrong_ones():
    """`harness_check` does this on a GPU, at full size."""
    attention = {"batch": 1, "heads": 4, "length": 512, "size": 128}
    for variants, inputs, shape in [
        (precision.attention_variants(), precision.attention_inputs, attention),
        (
            precision.product_variants(),
            precision.product_inputs,
            {"size": 768, "dtype": "bfloat16"},
        ),
        (
            precision.float32_product_variants(),
            precision.product_inputs,
            {"size": 256, "dtype": "float"},
        ),
    ]:
        variants = [each for each in variants if each.name != "cudnn"]
        frame = bench("cpu", variants, inputs, [shape | {"device": "cpu"}], rounds=1).frame
        assert (frame["faulty"] == frame["reason"].str.contains("are wrong")).all(), (
            frame.to_string()
        )
        assert (frame["faulty"] == (frame["status"] != "ok")).all()


@pytest.mark.parametrize(("factor", "kind"), [(1 + 2e-5, "near miss"), (1.5, "gross error")])
@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_refusal_prints_a_tolerance_that_passes(device, library, factor, kind):
    def reason(tolerance):
        inputs = lambda rng, n: {"x": rng.standard_normal(n, dtype="float32")}  # noqa: E731
        problem = pk.Problem("p", inputs, lambda x: x + 0, tolerance=tolerance, arrays=library)
        variant = pk.Variant(lambda x: x * factor, arrays="torch")
        return outcomes(pk.compare(problem, [variant], [{"n": 999}], device=device, rounds=1))[0]

    advised = float(re.search(rf"{kind}.*tolerance=(\S+) would pass", reason(None))[1])
    assert reason(advised) == "ok" != reason(advised / 4)


def test_outputs_are_judged_and_poisoned_in_slices(device, monkeypatch):
    for name in ("CPU_SLICE_ELEMENTS", "GPU_SLICE_ELEMENTS"):
        monkeypatch.setattr(arrays, name, 1000)
    monkeypatch.setattr(staging, "POISON_ELEMENTS", 700)

    def spoiled(x):
        y = silu(x)
        y[40:42, 7] += 0.5
        return y

    run = bench(device, [silu, F.silu, spoiled], normal(device, (50, 333), dtype=torch.bfloat16))
    assert outcomes(run)[1] == "ok"
    assert "2 of 16,650 elements of 'out' are wrong, first at [40, 7]" in outcomes(run)[2]


# Problems, types and roofs


def test_a_pytorch_problem_has_the_whole_gate(device):
    def check(out, expected):
        assert expected.dtype == torch.float64 and out.device.type == PLACES[device]
        return (out - expected).abs() < 1e-3

    def half_done(x, out):
        torch.exp(x[:50], out=out[:50])

    variants = [lambda x, out: torch.exp(x, out=out), half_done, pk.Variant(lambda x: x, name="x")]
    for own in (None, check):
        inputs = lambda rng, n: {"x": torch.randn(n)}  # noqa: E731
        problem = pk.Problem("p", inputs, lambda x: x.exp(), check=own, arrays="torch")
        found = outcomes(pk.compare(problem, variants, [{"n": 100}], device=device, rounds=2))
        assert found[0] == "ok" and "50 of 100 elements of 'out' are unwritten" in found[1]
        assert ("returned False" if own else "are wrong") in found[2]


def test_pytorch_code_without_arrays_torch_gets_the_hint(device):
    def compare(inputs, reference, variant):
        problem = pk.Problem("p", inputs, reference)
        return outcomes(pk.compare(problem, [variant], [{}], device=device, rounds=1))[0]

    def inputs(rng):
        return {"x": rng.random(5)}

    for variant in (lambda x: torch.exp(x), lambda x: x.exp()):
        assert 'pk.Variant(..., arrays="torch")' in compare(inputs, lambda x: np.exp(x), variant)
    assert "arrays=" not in compare(inputs, lambda x: np.exp(x), lambda x: 1 / 0)
    for given in [
        (inputs, lambda x: torch.exp(x)),
        (lambda rng: {"x": torch.ones(3)}, lambda x: x),
    ]:
        with pytest.raises(pk.UsageError, match=r'pk.Problem\(..., arrays="torch"\)'):
            compare(*given, lambda x: x)


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_fp8_inputs_and_outputs(device, name):
    fp8 = getattr(torch, name)

    def quantize(x, factor=3.0):
        return (x.float() * factor).to(fp8)

    variants = {
        "a": quantize,
        "b": lambda x: (x.bfloat16() * 3).to(fp8),
        "c": lambda x: quantize(x, 4),
    }
    for dtype in (torch.float32, fp8):
        found = outcomes(bench(device, variants, normal(device, (9, 99), dtype=dtype)))
        assert found[:2] == ["ok", "ok"] and "are wrong" in found[2]
    drawn = lambda rng: {"x": rng.standard_normal(99).astype(getattr(ml_dtypes, name))}  # noqa: E731
    listed = [pk.Variant(fn, name=key, arrays="torch") for key, fn in variants.items()]
    run = pk.compare(pk.Problem("p", drawn, lambda x: 3 * x), listed, [{}], device=device, rounds=1)
    assert run.frame["status"].tolist() == ["ok", "ok", "failed"] and case(run)["unit"] == "fp8"


@pytest.mark.parametrize(
    ("dtype", "unit"), [(torch.float64, "fp64"), (torch.float, "fp32"), (torch.half, "bf16")]
)
def test_flops_are_counted_and_the_roof_follows_the_type(device, dtype, unit):
    variants = [torch.matmul, pk.Variant(torch.mm, unit="none")]
    run = bench(device, variants, normal(device, (512, 256), (256, 384), dtype=dtype))
    assert (case(run)["flops"], case(run)["unit"]) == (2 * 512 * 256 * 384, unit)
    assert [run.entries[0].unit(name) for name in ("matmul", "mm")] == [unit, "none"]
    assert run.frame["roof"][1] != unit


def test_a_causal_mask_halves_the_flops_and_a_given_count_stands(device):
    def attend(q, causal):
        return F.scaled_dot_product_attention(q, q, q, is_causal=causal)

    def inputs(causal):
        return *normal(device, (2, 3, 64, 32), dtype=torch.half)(), causal

    shapes = [{"causal": False}, {"causal": True}]
    whole = 4 * 6 * 64 * 64 * 32
    assert bench(device, [attend], inputs, shapes).frame["flops"].tolist() == [
        whole,
        whole * 65 / 128,
    ]
    given = bench(device, [attend], inputs, shapes, flops=lambda q: math.prod(q.shape))
    assert given.frame["flops"].tolist() == [6 * 64 * 32] * 2


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([silu], (torch.ones(3),), [{"n": 1}]), {}, "Ready tensors have their shape"),
        (([silu], lambda n: torch.ones(n)), {}, "lacks 'n'"),
        (([silu], lambda: None), {}, "gave None"),
        (([silu], torch.ones(3, dtype=torch.cfloat)), {}, "the type torch.complex64"),
        (([silu], (torch.ones(3), 2)), {}, "takes 1 positional argument but 2"),
        (([lambda x: None], torch.ones(3)), {}, "returned nothing, and changed none"),
        (([silu], torch.ones(3)), {"round": 3}, "Did you mean 'rounds'"),
    ],
)
def test_mistakes_are_named(arguments, options, message):
    with pytest.raises(pk.UsageError, match=message):
        bench("cpu", *arguments, **options)


def test_with_no_gpu_rows_are_skipped_and_nothing_is_drawn(no_gpu):
    assert outcomes(pk.bench([silu], lambda: 1 / 0)) == ["skipped: no GPU: hidden by the test"]
