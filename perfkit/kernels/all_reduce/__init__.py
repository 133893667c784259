"""An in-place all-reduce of two ranks: each holds n floats, and both end with the sum.

host_bounce  The values travel through pinned host memory, and the host waits for them.
push_fold    One kernel stores into the peer's memory, and after an event a second one adds.
one_shot     One kernel reads the peer's array directly, between two barriers.
low_latency  One kernel sends each value together with a flag, as NCCL's LL protocol does.

`protocols` has the kernels, `methods` queues them, and `link` offers them outside the harness.
With `compute_us`, each rank first spins for that long, as if it ran a layer.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from perfkit import driver
from perfkit.arrays import bits
from perfkit.device import utility_kernels
from perfkit.driver import Card, Work, in_sequence
from perfkit.driver.views import view_of
from perfkit.errors import UsageError
from perfkit.kernels.all_reduce import protocols
from perfkit.kernels.all_reduce.link import NO_PEER_ACCESS, Link
from perfkit.kernels.all_reduce.methods import METHODS, Pair, Rank, fewest_processors
from perfkit.kernels.parts import operands
from perfkit.lang import Array, Kernel, Stream
from perfkit.spec.problem import Problem
from perfkit.spec.variant import Scratch, Variant

__all__ = ["Link", "problem", "variants"]

# The inputs are tiny, because every all-reduce doubles them, and the harness may run 128 in a row
# before it restores them.
INPUT_SCALE = 2.0**-64
MAX_COMPUTE_US = 100_000


def inputs(rng: np.random.Generator, n: int, compute_us: float = 0) -> dict[str, np.ndarray]:
    """The error words count as inputs, so the harness checks that every sample leaves them zero."""
    operands.counts(n=n)
    if isinstance(compute_us, str) or not 0 <= compute_us <= MAX_COMPUTE_US:
        raise UsageError(f"compute_us must be from 0 to {MAX_COMPUTE_US:,}, not {compute_us!r}.")
    x0, x1 = (INPUT_SCALE * rng.standard_normal(n, np.float32) for _ in range(2))
    return {"x0": x0, "x1": x1, "errors0": np.zeros(1, np.int32), "errors1": np.zeros(1, np.int32)}


def large(x0: np.ndarray, x1: np.ndarray) -> dict[str, np.ndarray]:
    return {"x0": x0 / INPUT_SCALE * 1e30, "x1": x1 / INPUT_SCALE * 1e30}


def signed_zeros(x0: np.ndarray, x1: np.ndarray) -> dict[str, np.ndarray]:
    """Some protocols take 0 or -0 for a slot that the peer has not yet written."""
    return {"x0": 0 * x0, "x1": 0 * x1}


def reference(x0: np.ndarray, x1: np.ndarray) -> dict[str, np.ndarray]:
    return {"x0": x0 + x1, "x1": x0 + x1}


def check(x0: np.ndarray, x1: np.ndarray, expected: Mapping[str, np.ndarray]) -> str | None:
    """Every bit must match: the float64 sum of two floats rounds to their float32 sum."""
    total = bits(expected["x0"].astype(np.float32))
    for rank, x in enumerate((x0, x1)):
        if (wrong := bits(x) != total).any():
            return f"{wrong.sum():,} of rank {rank}'s sums differ, first at {wrong.argmax()}"
    return None


problem = Problem(
    "all_reduce",
    inputs,
    reference,
    flops=lambda n: 2 * n,
    bytes=lambda n: 24 * n,  # Each rank reads its own array and its peer's, and writes its own.
    inplace=["x0", "x1"],
    check=check,
    identical=True,
    ranks=2,
    homes={"x1": 1, "errors1": 1, "mail1": 1},
    edge_cases={"large": large, "zero": signed_zeros},
)


def prepare(n: int) -> dict[str, Scratch]:
    return dict.fromkeys(["mail0", "mail1"], Scratch(protocols.mailbox_words(n), np.int32))


def variant(method: str, *kernels: Kernel) -> Variant:
    def bind(
        x0: Array,
        x1: Array,
        mail0: Array,
        mail1: Array,
        errors0: Array,
        errors1: Array,
        streams: Sequence[Stream],
        compute_us: float = 0,
    ) -> Work:
        zero, one = (
            Rank(view_of(x), view_of(mail), view_of(errors), driver.stream_handle(stream))
            for x, mail, errors, stream in (
                (x0, mail0, errors0, streams[0]),
                (x1, mail1, errors1, streams[1]),
            )
        )
        spin = utility_kernels.pause().over(1, int(1000 * compute_us))
        compute = [spin.bind_on_any_card(rank.stream) for rank in (zero, one) if compute_us]
        pair = Pair((zero, one), fewest_processors([zero.stream, one.stream]))
        return in_sequence(compute + METHODS[method](pair))

    @functools.wraps(bind)
    def all_reduce(*args: Any, **kwargs: Any) -> None:
        bind(*args, **kwargs)()

    def supports(card: Card, peer_access: bool) -> str | None:
        if card.kind != "gpu":
            return "it needs a GPU"
        return None if peer_access or method == "host_bounce" else NO_PEER_ACCESS

    vars(all_reduce)["bind"] = bind
    return Variant(
        all_reduce,
        name=method,
        about=METHODS[method].__doc__ or "",
        prepare=prepare,
        kernels=lambda: kernels,
        supports=supports,
    )


variants = [
    variant("host_bounce", protocols.all_reduce_add()),
    variant(
        "push_fold",
        protocols.all_reduce_push_fold(folds=False),
        protocols.all_reduce_push_fold(folds=True),
    ),
    variant("one_shot", protocols.all_reduce_one_shot()),
    variant("low_latency", protocols.all_reduce_low_latency()),
]
