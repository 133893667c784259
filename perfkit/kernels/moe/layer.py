"""The whole layer: it groups, computes each expert's down(silu(gate(x)) * up(x)), and combines.

argsort            This groups by sorting, and multiplies in float32.
counting           This groups by counting, and multiplies in float32.
tuned              This is `ungrouped`'s two launches for a few tokens, and else `tuned_grouped`.
tuned_grouped      This groups by counting, and multiplies in bf16 on the tensor cores.
tuned_unpipelined  This is `tuned_grouped`, but it never takes the `pipelined` GEMM.
tuned_argsort      This is `tuned_grouped`, but it groups by sorting.
tuned_separate     This is `tuned_grouped`, but it combines in two launches.

`gate_up[experts, 2 * intermediate, hidden / 2]` has each expert's gate rows and then its up rows,
and `down[experts, hidden, intermediate / 2]` has its down rows. A byte has two unsigned codes, with
the even column's in its low half. A weight is scale * code + bias, and each group of 64 columns has
its own scale and bias.
"""

from typing import Literal, NamedTuple

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.errors import UsageError
from perfkit.kernels import silu_gate
from perfkit.kernels.moe import combine, group, rows, ungrouped
from perfkit.kernels.moe import experts as gemms
from perfkit.kernels.moe import routing as routes
from perfkit.kernels.moe.experts import GROUP
from perfkit.kernels.moe.group import Grouping
from perfkit.kernels.parts import edge_cases, operands
from perfkit.kernels.parts.variants import planned_variant
from perfkit.lang import Array, Launch, Launcher, Stream, partial_launcher
from perfkit.spec.problem import Problem
from perfkit.spec.tolerance import Tolerance
from perfkit.spec.variant import Scratch, Variant
from perfkit.threads import thread_map

__all__ = ["argsort", "counting", "problem", "tuned", "work_bytes"]

# x, the weights and every intermediate result are each rounded to the 8 bits of a bfloat16.
BFLOAT16_TOLERANCE = Tolerance(rtol=2**-7, rms=2**-4)
SUFFIXES = ("", "_scales", "_biases")
Stage = Literal["group", "experts", "combine"]


class Sizes(NamedTuple):
    """The sizes of a layer. Each token chooses `top` experts."""

    experts: int
    tokens: int
    top: int = 4
    hidden: int = 256
    intermediate: int = 512

    def check(self) -> "Sizes":
        routes.check_shape(self.experts, self.tokens, self.top, self.hidden)
        operands.counts(intermediate=self.intermediate)
        if self.hidden % GROUP or self.intermediate % GROUP:
            both = f"{self.hidden} and {self.intermediate}"
            raise UsageError(f"hidden and intermediate must be multiples of {GROUP}, not {both}.")
        return self

    def matrices(self) -> dict[str, tuple[int, int]]:
        inner, hidden = self.intermediate, self.hidden
        return {"gate_up": (2 * inner, hidden), "down": (hidden, inner)}

    def operands(self) -> routes.Parts:
        """The arrays that the caller passes."""
        found: dict[str, tuple[tuple[int, ...], str]] = {
            "x": ((self.tokens, self.hidden), "f4"),
            "out": ((self.tokens, self.hidden), "f4"),
            "ids": ((self.tokens, self.top), "i4"),
            "weights": ((self.tokens, self.top), "f4"),
        }
        for name, (count, cols) in self.matrices().items():
            found[name] = (self.experts, count, cols // 2), "u1"
            for suffix in SUFFIXES[1:]:
                found[name + suffix] = (self.experts, count, cols // GROUP), "f4"
        return found

    def parts(self, bf16: bool) -> routes.Parts:
        """The intermediate arrays, which lie in `work`."""
        count = self.tokens * self.top
        hidden_words = rows.bf16_words(self.hidden) if bf16 else self.hidden
        inner_words = rows.bf16_words(self.intermediate) if bf16 else self.intermediate
        return {
            **group.outputs(self.experts, self.tokens, self.top, hidden_words),
            **group.work_parts(self.experts, count),
            "inner": ((count, inner_words), "f4"),
            "results": ((count, self.hidden), "f4"),
            "restored": ((count, self.hidden), "f4"),
        }


def inputs(
    rng: np.random.Generator,
    experts: int,
    tokens: int,
    routing: str,
    top: int = 4,
    hidden: int = 256,
    intermediate: int = 512,
) -> dict[str, np.ndarray]:
    """The weights are centred on zero, and scaled so that a GEMM keeps a row's magnitude."""
    sizes = Sizes(experts, tokens, top, hidden, intermediate).check()
    made = dict(group.inputs(rng, experts, tokens, routing, top, hidden))
    made["weights"] = routes.draw_weights(rng, tokens, top)
    for name, (count, cols) in sizes.matrices().items():
        made[name] = rng.integers(0, 2**64, (experts, count, cols // 16), np.uint64).view(np.uint8)
        scales, zeros = rng.random((2, experts, count, cols // GROUP), np.float32)
        scales = (scales + 0.5) * np.float32(0.2 / cols**0.5)
        made |= {f"{name}_scales": scales, f"{name}_biases": scales * (-6.5 - 2 * zeros)}
    return made


def times(x: np.ndarray, codes: np.ndarray, scales: np.ndarray, biases: np.ndarray) -> np.ndarray:
    """Returns x @ W.T for one expert. It decodes few rows at a time, so that they stay cached."""
    found = biases @ x.reshape(len(x), -1, GROUP).sum(axis=2).T
    halves = [np.ascontiguousarray(x[:, odd::2]) for odd in (0, 1)]
    step = 128
    for part in (slice(at, at + step) for at in range(0, len(codes), step)):
        own = codes[part].reshape(*scales[part].shape, -1)
        for nibbles, half in zip((own & 15, own >> 4), halves, strict=True):
            scaled = (nibbles * scales[part, :, None]).reshape(len(own), -1)
            found[part] += np.einsum("rk,tk->rt", scaled, half)
    return found.T


def reference(
    x: np.ndarray, ids: np.ndarray, weights: np.ndarray, **matrices: np.ndarray
) -> np.ndarray:
    order = routes.true_order(ids, len(matrices["down"]))
    results = np.zeros((ids.size, x.shape[1]))

    def run(expert: int) -> None:
        own = slice(*order.offsets[expert : expert + 2])
        first, second = ([matrices[m + s][expert] for s in SUFFIXES] for m in ("gate_up", "down"))
        gate, up = np.split(times(x[order.routes[own] // ids.shape[1]], *first), 2, axis=1)
        results[own] = times(silu_gate.reference(gate, up), *second)

    thread_map(run, np.flatnonzero(np.diff(order.offsets)).tolist())
    return combine.reference(results, order.places, weights)


def expert_bytes(hidden: int, intermediate: int) -> int:
    group_bytes = GROUP // 2 + 8  # A group has its codes, a scale and a bias.
    return 3 * hidden * intermediate * group_bytes // GROUP


def weight_bytes(ids: np.ndarray, hidden: int, intermediate: int) -> int:
    """The bytes of the three matrices of every expert that has a route."""
    return len(np.unique(ids[ids >= 0])) * expert_bytes(hidden, intermediate)


def traffic(x: np.ndarray, ids: np.ndarray, hidden: int, intermediate: int) -> int:
    return weight_bytes(ids, hidden, intermediate) + 2 * x.nbytes + 2 * ids.nbytes


problem = Problem(
    "moe_layer",
    inputs,
    reference,
    flops=lambda ids, hidden, intermediate: 6 * int((ids >= 0).sum()) * hidden * intermediate,
    bytes=traffic,
    tolerance=Tolerance(rtol=2**-16, rms=2**-16),  # It allows for two float32 GEMMs in a row.
    unit="bf16",
    edge_cases={
        "large": edge_cases.past_exp,
        "masked": routes.drop_most,
        "constant": routes.to_last_expert,
    },
)


class Config(NamedTuple):
    """How each stage of the layer is done. A probe runs `only` one of the stages."""

    grouping: Grouping = Grouping.COUNTING
    gemm: gemms.Method = "float32"
    fused_combine: bool = True
    always_groups: bool = True
    only: Stage | None = None

    @property
    def bf16(self) -> bool:
        return self.gemm != "float32"


def _matrix(given: dict[str, View], name: str) -> list[View]:
    return [given[name + suffix] for suffix in SUFFIXES]


def plan_stages(
    config: Config, given: dict[str, View], source: dict[str, View], target: dict[str, View]
) -> dict[Stage, list[Launch]]:
    """Each stage reads what the one before it left in `source`, and writes into `target`."""
    gate_up, down = _matrix(given, "gate_up"), _matrix(given, "down")
    order = [source["sorted_ids"], source["offsets"]]
    errors = given["errors"]
    restored = None if config.fused_combine else target["restored"]
    return {
        "group": group.plan(config.grouping, given["x"], given["ids"], errors, target, config.bf16),
        "experts": [
            gemms.plan(
                gate_up, source["gathered"], target["inner"], order, config.gemm, gated=True
            ),
            gemms.plan(down, target["inner"], target["results"], order, config.gemm, gated=False),
        ],
        "combine": combine.plan(
            source["results"], source["places"], given["weights"], given["out"], errors, restored
        ),
    }


def moe_layer(
    config: Config,
    x: Array,
    ids: Array,
    weights: Array,
    gate_up: Array,
    gate_up_scales: Array,
    gate_up_biases: Array,
    down: Array,
    down_scales: Array,
    down_biases: Array,
    out: Array,
    work: Array,
    errors: Array,
    left: Array | None = None,
    stream: Stream = None,
) -> list[Launch]:
    """Computes the layer into `out`. `work` has `work_bytes`, and `errors` counts bad ids.

    Only a probe of one stage passes `left`, which holds what earlier stages would leave in `work`.
    """
    given = {name: view for name, view in locals().items() if isinstance(view, View)}
    if len(down.shape) != 3:
        raise UsageError(f"down must have three dimensions, not the shape {down.shape}.")
    experts, _, packed = down.shape
    tokens, top, hidden = routes.checked_sizes("ids", ids, x, experts, errors)
    sizes = Sizes(experts, tokens, top, hidden, 2 * packed).check()
    for name, (shape, dtype) in sizes.operands().items():
        operands.dense(shape, dtype, **{name: given[name]})
    operands.aligned(x=x, out=out, gate_up=gate_up, down=down)
    operands.apart({"work": work, "errors": errors}, given)
    operands.apart({"out": out}, {"weights": weights})  # Only the last launch writes `out`.
    is_faster = ungrouped.is_faster(ids.size, experts, expert_bytes(hidden, sizes.intermediate))
    # Without grouping, the last launch also reads these.
    overwrites = any(out.meets(view) for view in (ids, down, down_scales, down_biases))
    if is_faster and not overwrites and not config.always_groups:
        inner = routes.carve(work, sizes.parts(bf16=False))["inner"]
        return ungrouped.plan(given, _matrix(given, "gate_up"), _matrix(given, "down"), inner)
    source = routes.carve(left or work, sizes.parts(config.bf16))
    target = routes.carve(work, sizes.parts(config.bf16))
    stages = plan_stages(config, given, source, target)
    if config.only:
        return stages[config.only]
    return [launch for stage in stages.values() for launch in stage]


argsort = partial_launcher(moe_layer, Config(grouping=Grouping.ARGSORT))
counting = partial_launcher(moe_layer, Config())
tuned = partial_launcher(moe_layer, Config(gemm="tensor_cores", always_groups=False))
tuned_grouped = partial_launcher(moe_layer, Config(gemm="tensor_cores"))
tuned_unpipelined = partial_launcher(moe_layer, Config(gemm="unpipelined"))
tuned_argsort = partial_launcher(moe_layer, Config(grouping=Grouping.ARGSORT, gemm="tensor_cores"))
tuned_separate = partial_launcher(moe_layer, Config(gemm="tensor_cores", fused_combine=False))


def work_bytes(experts: int, tokens: int, top: int, hidden: int, intermediate: int) -> int:
    sizes = Sizes(experts, tokens, top, hidden, intermediate).check()
    return max(routes.bytes_of(sizes.parts(bf16)) for bf16 in (False, True))


def prepare(
    experts: int, tokens: int, top: int, hidden: int, intermediate: int
) -> dict[str, Scratch]:
    return routes.scratch(work_bytes(experts, tokens, top, hidden, intermediate))


def example_arguments(routing: str = "", **shape: int) -> dict[str, View]:
    sizes = Sizes(**shape).check()
    arrays = {
        name: placeholder(*own, dtype=dtype) for name, (own, dtype) in sizes.operands().items()
    }
    return arrays | routes.example_scratch(work_bytes(*sizes))


def variant(
    name: str, fn: Launcher[...], about: str, tolerance: Tolerance | None = None
) -> Variant:
    return planned_variant(
        fn, example_arguments, prepare=prepare, name=name, about=about, tolerance=tolerance
    )


variants = [
    variant(
        "argsort",
        argsort,
        "It groups by sorting, multiplies in float32 for eight routes at a time, and combines.",
    ),
    variant("counting", counting, "This is argsort, but it groups by counting."),
    variant(
        "tuned",
        tuned,
        "It dequantizes to bf16 in registers, for the tensor cores. A few tokens take two launches "
        "of matrix-vector products, with no grouping. For more, it is tuned_grouped.",
        BFLOAT16_TOLERANCE,
    ),
    variant(
        "tuned_grouped",
        tuned_grouped,
        "This is counting, but on the tensor cores. On sm_90, a large layer's blocks are "
        "persistent, and producer warps fill a pipeline of weights for them.",
        BFLOAT16_TOLERANCE,
    ),
    variant(
        "tuned_unpipelined",
        tuned_unpipelined,
        "This is tuned_grouped, but every warp loads its own weights, and waits for them.",
        BFLOAT16_TOLERANCE,
    ),
    variant(
        "tuned_argsort",
        tuned_argsort,
        "This is tuned_grouped, but it groups by sorting.",
        BFLOAT16_TOLERANCE,
    ),
    variant(
        "tuned_separate",
        tuned_separate,
        "This is tuned_grouped, but it combines in two launches.",
        BFLOAT16_TOLERANCE,
    ),
]
