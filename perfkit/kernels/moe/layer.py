"""The whole layer: group, each expert's down(silu(gate(x)) * up(x)), and combine.

`gate_up[experts, 2 * intermediate, hidden / 2]` has each expert's gate rows and then its up rows,
and `down[experts, hidden, intermediate / 2]` the rest. A byte has two unsigned codes, the even
column's in its low half. A weight is scale * code + bias, with those of its group of 64 columns.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from perfkit.driver.views import View, placeholder
from perfkit.errors import UsageError
from perfkit.kernels import silu_gate
from perfkit.kernels.moe import combine, group, rows
from perfkit.kernels.moe import experts as products
from perfkit.kernels.moe import routing as routes
from perfkit.kernels.moe.experts import GROUP
from perfkit.kernels.parts import operands
from perfkit.kernels.parts.variants import planned_variant
from perfkit.lang import Launch, launcher
from perfkit.spec.problem import Problem
from perfkit.spec.tolerance import Tolerance
from perfkit.spec.variant import Variant
from perfkit.threads import thread_map

__all__ = ["argsort", "counting", "problem", "tuned", "work_bytes"]

# x, the weights and every intermediate result are each rounded to the 8 bits of a bfloat16.
BFLOAT16_TOLERANCE = Tolerance(rtol=2**-7, rms=2**-4)
SUFFIXES = ("", "_scales", "_biases")


class Sizes(NamedTuple):
    experts: int
    tokens: int
    top: int = 4
    hidden: int = 256
    intermediate: int = 512

    def check(self) -> "Sizes":
        routes.check_shape(*self[:4])
        operands.counts(intermediate=self.intermediate)
        if self.hidden % GROUP or self.intermediate % GROUP:
            both = f"{self.hidden} and {self.intermediate}"
            raise UsageError(f"hidden and intermediate must be multiples of {GROUP}, not {both}.")
        return self

    def matrices(self) -> dict[str, tuple[int, int]]:
        inner, hidden = self.intermediate, self.hidden
        return {"gate_up": (2 * inner, hidden), "down": (hidden, inner)}

    def operands(self) -> routes.Parts:
        tokens, table = (self.tokens, self.hidden), (self.tokens, self.top)
        found: dict[str, Any] = {"x": (tokens, "f4"), "out": (tokens, "f4")}
        found |= {"ids": (table, "i4"), "weights": (table, "f4")}
        for name, (count, cols) in self.matrices().items():
            found[name] = (self.experts, count, cols // 2), "u1"
            for suffix in SUFFIXES[1:]:
                found[name + suffix] = (self.experts, count, cols // GROUP), "f4"
        return found

    def parts(self, narrow: bool) -> routes.Parts:
        count, words = self.tokens * self.top, rows.narrow_words if narrow else int
        return {
            **group.outputs(self.experts, self.tokens, self.top, words(self.hidden)),
            **group.own_parts(self.experts, count),
            "inner": ((count, words(self.intermediate)), "f4"),
            **dict.fromkeys(["results", "restored"], ((count, self.hidden), "f4")),
        }


def inputs(
    rng: Any,
    experts: int,
    tokens: int,
    routing: str,
    top: int = 4,
    hidden: int = 256,
    intermediate: int = 512,
) -> dict[str, np.ndarray]:
    """The weights lie about zero, and keep a row's size about as it is."""
    sizes = Sizes(experts, tokens, top, hidden, intermediate).check()
    made = dict(group.inputs(rng, *sizes[:2], routing, top, hidden))
    made["weights"] = routes.draw_weights(rng, tokens, top)
    for name, (count, cols) in sizes.matrices().items():
        made[name] = rng.integers(0, 2**64, (experts, count, cols // 16), np.uint64).view(np.uint8)
        scales, zeros = rng.random((2, experts, count, cols // GROUP), np.float32)
        scales = (scales + 0.5) * np.float32(0.2 / cols**0.5)
        made |= {f"{name}_scales": scales, f"{name}_biases": scales * (-6.5 - 2 * zeros)}
    return made


def times(x: np.ndarray, codes: np.ndarray, scales: np.ndarray, biases: np.ndarray) -> np.ndarray:
    """x @ W.T for one expert. It decodes few rows at a time, so that they stay in the cache."""
    found = biases @ x.reshape(len(x), -1, GROUP).sum(axis=2).T
    halves, step = [np.ascontiguousarray(x[:, odd::2]) for odd in (0, 1)], 128
    for part in (slice(at, at + step) for at in range(0, len(codes), step)):
        own = codes[part].reshape(*scales[part].shape, -1)
        for nibbles, half in zip((own & 15, own >> 4), halves, strict=True):
            scaled = (nibbles * scales[part, :, None]).reshape(len(own), -1)
            found[part] += np.einsum("rk,tk->rt", scaled, half)
    return found.T


def reference(x: np.ndarray, ids: np.ndarray, weights: np.ndarray, **matrices: Any) -> np.ndarray:
    order = routes.true_order(ids, len(matrices["down"]))
    results = np.zeros((ids.size, x.shape[1]))

    def run(expert: int) -> None:
        own = slice(*order.offsets[expert : expert + 2])
        first, second = ([matrices[m + s][expert] for s in SUFFIXES] for m in ("gate_up", "down"))
        gate, up = np.split(times(x[order.routes[own] // ids.shape[1]], *first), 2, axis=1)
        results[own] = times(silu_gate.reference(gate, up), *second)

    thread_map(run, np.flatnonzero(np.diff(order.offsets)).tolist())
    return combine.reference(results, order.places, weights)


def weight_bytes(ids: np.ndarray, hidden: int, intermediate: int) -> int:
    """Those of the experts that have a route."""
    return len(np.unique(ids[ids >= 0])) * 3 * hidden * intermediate * (GROUP // 2 + 8) // GROUP


def traffic(x: np.ndarray, ids: np.ndarray, hidden: int, intermediate: int) -> int:
    return weight_bytes(ids, hidden, intermediate) + 2 * x.nbytes + 2 * ids.nbytes


problem = Problem(
    "moe_layer",
    inputs,
    reference,
    flops=lambda ids, hidden, intermediate: 6 * int((ids >= 0).sum()) * hidden * intermediate,
    bytes=traffic,
    tolerance=Tolerance(rtol=2**-16, rms=2**-16),  # Two float32 products, one after the other.
    unit="bf16",
)


class Path(NamedTuple):
    """Whether it groups by counting, multiplies in bfloat16, and combines in one launch.

    Only a probe leaves out the decoding of the weights.
    """

    counts: bool
    narrow: bool
    fuses: bool
    decodes: bool = True


def stages(
    path: Path, given: dict[str, View], source: dict[str, View], target: dict[str, View]
) -> dict[str, list[Launch]]:
    """Each stage reads what the one before it left in `source`, and writes into `target`."""
    first, second = ([given[name + s] for s in SUFFIXES] for name in ("gate_up", "down"))
    order, errors, narrow = [source["sorted_ids"], source["offsets"]], given["errors"], path.narrow
    ending = given["weights"], given["out"], errors, None if path.fuses else target["restored"]
    how = "plain" if not narrow else "tensor" if path.decodes else "no_decode"
    return {
        "group": group.plan(path.counts, given["x"], given["ids"], errors, target, narrow),
        "experts": [
            products.plan(first, source["gathered"], target["inner"], order, True, how),
            products.plan(second, target["inner"], target["results"], order, False, how),
        ],
        "combine": combine.plan(source["results"], source["places"], *ending),
    }


def layer_launcher(path: Path, stage: str = "") -> Any:
    """With a `stage`, it launches that alone, on what the stages before it `left`."""

    @launcher
    def launch(
        x: View,
        ids: View,
        weights: View,
        gate_up: View,
        gate_up_scales: View,
        gate_up_biases: View,
        down: View,
        down_scales: View,
        down_biases: View,
        out: View,
        work: View,
        errors: View,
        left: View | None = None,
    ) -> list[Launch]:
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
        operands.apart({"out": out}, {"weights": weights})  # Only the last launch writes it.
        source, target = (
            routes.carve(each, sizes.parts(path.narrow)) for each in (left or work, work)
        )
        planned = stages(path, given, source, target)
        return planned[stage] if stage else [each for part in planned.values() for each in part]

    return launch


def work_bytes(experts: int, tokens: int, top: int, hidden: int, intermediate: int) -> int:
    sizes = Sizes(experts, tokens, top, hidden, intermediate).check()
    return max(routes.bytes_of(sizes.parts(narrow)) for narrow in (False, True))


def prepare(experts: int, tokens: int, top: int, hidden: int, intermediate: int) -> dict[str, Any]:
    return routes.scratch(work_bytes(experts, tokens, top, hidden, intermediate))


def example_arguments(routing: str = "", **shape: int) -> dict[str, View]:
    sizes = Sizes(**shape).check()
    arrays = {
        name: placeholder(*own, dtype=dtype) for name, (own, dtype) in sizes.operands().items()
    }
    return arrays | routes.blank_scratch(work_bytes(*sizes))


RUNGS = {
    "argsort": (
        Path(False, False, True),
        "Groups by sorting, multiplies in float32 for eight routes at a time, and combines fused.",
    ),
    "counting": (Path(True, False, True), "The same, grouping by counting."),
    "tuned": (
        Path(True, True, True),
        "The same, with the weights decoded to bfloat16 in registers, for the tensor cores.",
    ),
    "tuned_argsort": (Path(False, True, True), "tuned, but grouping by sorting."),
    "tuned_separate": (Path(True, True, False), "tuned, but combining in two launches."),
}


def variant(name: str, path: Path, about: str) -> Variant:
    own = BFLOAT16_TOLERANCE if path.narrow else None
    return planned_variant(
        layer_launcher(path),
        example_arguments,
        prepare=prepare,
        name=name,
        about=about,
        tolerance=own,
    )


variants = [variant(name, *rest) for name, rest in RUNGS.items()]
argsort: Callable[..., Any] = variants[0].fn
counting: Callable[..., Any] = variants[1].fn
tuned: Callable[..., Any] = variants[2].fn
