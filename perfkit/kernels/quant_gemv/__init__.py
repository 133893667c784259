"""out[m, n] = activations[m, k] @ weights[n, k].T, for weights in four of GGUF's formats.

The activations are int8 `codes`, with `scales` and `sums` for each 32, as `quantize_q8` gives them.

    default            A warp walks along a row. Each lane decodes 16 bytes, and uses dp4a.
    word               Lanes load 4 bytes at a time, and so decode the scales more often.
    rows2, rows4       A warp takes several rows, and reuses its activations for them.
    wide               Blocks have 512 threads in place of 256.
    lanes64, lanes128  Two or four warps share a row, and reduce through shared memory.
    tuned              Repacked weights go straight into the int8 tensor cores, with split-K.
    tuned_pdl          The same kernel loads its weights while the previous launch ends.
    read_floor         This probe only reads the weights.

`formats` describes GGUF's bytes, and `problems` has the reference. `template` is the kernel of the
plain variants, and `pieces` its decoders. `tensor` is the tuned kernel, and `tiles` its layout.
`probes` has kernels that show where the time goes. `model` finds these products in a model, which
comes from `gguf_file` or `random_models`.
"""

from perfkit.kernels.quant_gemv import problems, template, tensor
from perfkit.kernels.quant_gemv.formats import FORMATS
from perfkit.kernels.quant_gemv.model import load_model, random_model
from perfkit.kernels.quant_gemv.probes import cut_down, read_floor
from perfkit.kernels.quant_gemv.template import launch_shape
from perfkit.spec.problem import Problem
from perfkit.spec.variant import Variant

__all__ = ["build", "cut_down", "launch_shape", "load_model", "random_model"]


def build(name: str) -> tuple[Problem, list[Variant]]:
    form = FORMATS[name.removeprefix("gemv_")]
    variants = [*template.variants(form), *tensor.variants(form), read_floor(form)]
    return problems.problem(form), variants
