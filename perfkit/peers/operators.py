"""`perfkit.ops` beside PyTorch's own operator, to time what a call costs."""

from dataclasses import replace

from perfkit.kernels import rms_norm
from perfkit.peers import Tensor, pytorch
from perfkit.spec import Problem, Variant


def _ours(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Calls perfkit.ops.rms_norm eagerly."""
    from perfkit import ops

    return ops.rms_norm(x, weight, eps)


def rms_norm_calls() -> tuple[Problem, list[Variant]]:
    theirs = pytorch.peers("rms_norm")[0]
    ours = Variant(_ours, name="perfkit.ops", arrays="torch")
    return replace(rms_norm.problem, name="rms_norm_call"), [theirs, ours]
