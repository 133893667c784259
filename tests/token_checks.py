"""Runs attention and whole tokens as a user would, on the GPU or simulated, and judges them."""

import inspect

import numpy as np
from kernel_checks import place

import perfkit as pk
from perfkit.driver import SIMULATED
from perfkit.harness.check.case import Case
from perfkit.harness.check.judge import judge
from perfkit.kernels import decode_token
from perfkit.kernels.quant_gemv import random_model
from perfkit.kernels.quant_gemv.random_models import Design

VARIANTS = ["separate", "fused", "fused_pdl", "staged_pdl"]
TINY = Design(
    "llama",
    layers=2,
    width=64,
    feed_forward=96,
    heads=4,
    kv_heads=2,
    head_size=64,
    vocabulary=41,
    tied=False,
    rope_base=1e4,
    types=("q8_0", "q8_0"),
)
SMALL = TINY._replace(width=256, feed_forward=512, vocabulary=1001, types=("q4_k", "q6_k"))
# Together these have every architecture, head size and format.
DESIGNS = {
    "llama": SMALL._replace(has_frequency_factors=True, types=("q5_k", "q8_0")),
    "qwen2": TINY._replace(architecture="qwen2", width=448, heads=7, kv_heads=1, tied=True),
    "qwen3": SMALL._replace(architecture="qwen3", head_size=128, tied=True),
}


def transformer(design=TINY, **changes):
    return decode_token.Transformer(random_model(design._replace(**changes)))


def launched(variant, case, launches=1):
    """Yields the outputs of each launch. All launches share the scratch memory."""

    def placed(value):
        return place(np.zeros(value.shape, value.dtype) if isinstance(value, pk.Scratch) else value)

    taken = inspect.signature(variant.fn).parameters
    inputs = {k: placed(v)[0] for k, v in (case.inputs | case.prepared(variant)).items()}
    for _ in range(launches):
        outputs = {k: place(np.full(out.shape, -77, out.dtype)) for k, out in case.outputs.items()}
        given = inputs | {name: view for name, (view, _) in outputs.items()}
        variant(**{name: view for name, view in given.items() if name in taken})
        yield {
            name: memory if SIMULATED else memory.copy_to_host().view(view.dtype)
            for name, (view, memory) in outputs.items()
        }


def check_attention(variant_name, edge=None, launches=1, **shape):
    problem, variants = pk.builtin("decode_attention")
    case = Case(problem, shape, seed=3)
    case = case.edge_case(edge) if edge else case
    for outputs in launched(variants[variant_name], case, launches):
        assert judge(case, outputs, problem.tolerance)["error_ratio"] <= 1


def check_token(model, variant_name, context, launches=1):
    problem, variants = decode_token.of_model(model)
    case = Case(problem, {"context": context}, seed=3)
    for outputs in launched(variants[variant_name], case, launches):
        observed = judge(case, outputs, None)["observed"]
        assert observed["logits_error"] < 0.1 and observed["error_ratio"] < 0.8
