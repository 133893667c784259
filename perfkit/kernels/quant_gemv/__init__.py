"""out[m, n] = activations[m, k] @ weights[n, k].T, for weights in four of GGUF's formats.

`formats` knows the bytes, `problems` the truth and the cost. `template` is the family of plain
kernels, `tensor` the tuned one, and `probes` the cut-down ones that show where the time goes.
`model` finds these products in a GGUF file.
"""

from perfkit.kernels.quant_gemv import problems, template, tensor
from perfkit.kernels.quant_gemv.formats import FORMATS
from perfkit.kernels.quant_gemv.model import load_model
from perfkit.kernels.quant_gemv.probes import cut_down, read_floor
from perfkit.kernels.quant_gemv.template import launch_shape
from perfkit.spec.problem import Problem
from perfkit.spec.variant import Variant

__all__ = ["build", "cut_down", "launch_shape", "load_model"]


def build(name: str) -> tuple[Problem, list[Variant]]:
    form = FORMATS[name.removeprefix("gemv_")]
    return problems.problem(form), [
        *template.variants(form),
        *tensor.variants(form),
        read_floor(form),
    ]
