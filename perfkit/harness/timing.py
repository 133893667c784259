"""Times the variants that passed the gate: in blocks of rounds, shuffled in each round."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np

from perfkit.device.base import Device
from perfkit.errors import describe
from perfkit.harness.gate import LOADED, Entrant
from perfkit.harness.judge import Fault
from perfkit.harness.options import Options
from perfkit.harness.sampler import Sampler, Series, WaitsOnHost
from perfkit.harness.staging import Buffers
from perfkit.runs.records import GPU_MODES, HOST_MODES

BLOCKS = 8
LAUNCHES = 64
# The driver's queue is finite, and the host would block on it behind a hold.
HELD_LAUNCHES = 32
# Slow kernels get fewer launches a sample, so that a sample takes at most about this long.
SAMPLE_US = 4500
# `cold` rotates over this many times the size of L2.
COLD_FACTOR = 4
WAITS = "it waits on the host, so only `solo` and `batched` can time it"

Emit = Callable[..., None]


class Timing:
    """`emit(kind, **fields)` records. `touched` is the fewest bytes that any entrant moves."""

    def __init__(
        self,
        device: Device,
        entrants: Sequence[Entrant],
        touched: int,
        options: Options,
        emit: Emit,
    ) -> None:
        self.device, self.options, self.emit = device, options, emit
        self.shuffler = random.Random(options.seed)
        self.series = list(self._plan(entrants, self._cold_copies(entrants, touched)))

    def _cold_copies(self, entrants: Sequence[Entrant], touched: int) -> int:
        sizes = {o.key: o.layout.size for e in entrants for o in e.binding.operands.values()}
        wanted = math.ceil(COLD_FACTOR * self.device.card.cache_bytes / max(touched, 1))
        # Two blocks' buffers exist at once, and results may take as much again.
        room = self.device.free_bytes() // (4 * max(sum(sizes.values()), 1))
        return max(min(wanted, room, LAUNCHES), 1)

    def _plan(self, entrants: Sequence[Entrant], copies: int) -> Iterator[Series]:
        modes, clocks = list(self.options.modes), {entrant.clock for entrant in entrants}
        if "host" in clocks and not set(modes) & set(HOST_MODES):
            modes.append("batched")
        for mode in modes:
            for entrant in entrants:
                if mode in HOST_MODES:
                    yield Series(entrant, mode, "host", 1 if mode == "solo" else LAUNCHES)
                    continue
                if entrant.clock == "host":
                    self.emit("skip", variant=entrant.name, mode=mode, reason=WAITS)
                    continue
                fitting = 2 ** int(math.log2(max(SAMPLE_US / entrant.device_us, 1)))
                # A ratio never mixes clocks: if one variant must be held, all are held as well.
                for clock in sorted({entrant.clock} | (clocks & {"held"})):
                    launches = min(fitting, LAUNCHES if clock == "graph" else HELD_LAUNCHES)
                    rotating = min(copies, launches) if mode == "cold" else 1
                    yield Series(entrant, mode, clock, launches, rotating)

    def run(self) -> None:
        rounds = np.array_split(range(self.options.rounds), min(BLOCKS, self.options.rounds))
        conditions, asked = [], -math.inf
        buffers = None
        for block, share in enumerate(rounds):
            if not self.series:
                break
            # The last block's buffers live until these are allocated, so addresses really change.
            copies = max(series.copies for series in self.series)
            renewed = Buffers(self.device, copies, self.shuffler)
            self._load(renewed)
            buffers = renewed
            for mode in (*HOST_MODES, *GPU_MODES):
                self._time_mode(mode, block, len(share), buffers)
            if time.monotonic() - asked > 0.1:
                conditions.append(self.device.conditions())
                asked = time.monotonic()
        if any(conditions):
            self.emit("conditions", **_worst(conditions))

    def _load(self, buffers: Buffers) -> None:
        bindings = [series.entrant.binding for series in self.series]
        loads = (
            b.loads(buffers, buffers.copies, "scratch", *LOADED) for b in dict.fromkeys(bindings)
        )
        self.device.copy(list({job for jobs in loads for job in jobs}))

    def _time_mode(self, mode: str, block: int, rounds: int, buffers: Buffers) -> None:
        chosen = [series for series in self.series if series.mode == mode]
        samplers: dict[Series, Sampler] = {}
        samples: list[tuple[int, float]] = []
        with ExitStack() as stack:
            stack.callback(self._record, mode, block, chosen, samples)
            for series in self._shuffled(chosen):
                with self._blaming(series, buffers):
                    samplers[series] = stack.enter_context(closing(Sampler(series, buffers)))
            for series in self._shuffled(chosen) if block == 0 else ():
                deadline = time.monotonic() + self.options.warmup
                with self._blaming(series, buffers):
                    while time.monotonic() < deadline:
                        samplers[series].sample()
            for _ in range(rounds):
                for series in self._shuffled(chosen):
                    with self._blaming(series, buffers):
                        samples.append((chosen.index(series), samplers[series].sample()))

    def _shuffled(self, chosen: list[Series]) -> Iterator[Series]:
        order = self.shuffler.sample(chosen, len(chosen))
        return (series for series in order if series in self.series)

    def _record(self, mode: str, block: int, chosen: list[Series], samples: list[Any]) -> None:
        if samples:
            series = [
                {
                    "variant": s.entrant.name,
                    "clock": s.clock,
                    "launches": s.launches,
                    "copies": s.copies,
                }
                for s in chosen
            ]
            rounded = [[index, float(f"{us:.6g}")] for index, us in samples]
            self.emit("timing", mode=mode, block=block, series=series, samples=rounded)

    @contextmanager
    def _blaming(self, series: Series, buffers: Buffers) -> Iterator[None]:
        """Whatever goes wrong inside takes this variant out, and the others go on."""
        name = series.entrant.name
        try:
            yield
        except WaitsOnHost:
            self.series.remove(series)
            self.emit("skip", variant=name, mode=series.mode, clock=series.clock, reason=WAITS)
        except (Exception, SystemExit) as error:
            self.series = [each for each in self.series if each.entrant is not series.entrant]
            what = str(error) if isinstance(error, Fault) else f"it raised {describe(error)}"
            reason = f"right at the gate, but not while it was timed ({series.mode}): {what}"
            figures = error.figures if isinstance(error, Fault) else {}
            self.emit("gate", variant=name, status="failed", reason=reason, **figures)
            self.device.synchronize()
            self._load(buffers)


def _worst(conditions: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "throttled": sorted(
            {reason for each in conditions for reason in each.get("throttled", ())}
        ),
        "others": max((each["others"] for each in conditions if "others" in each), default=None),
        "sm_mhz": min((each["sm_mhz"] for each in conditions if "sm_mhz" in each), default=None),
    }
