"""Times the variants that passed the gate, in rounds.

A round takes one sample of each variant, in a shuffled order that the next round reverses. The
rounds are grouped into blocks, and each block has new buffers and new graphs. A series is all the
samples of one variant, in one mode and by one clock. docs/method.md explains modes and clocks.
"""

import math
import random
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

import numpy as np

from perfkit.device.base import Device
from perfkit.errors import describe, is_out_of_memory
from perfkit.harness.case_log import CaseLog
from perfkit.harness.check.gate import CheckedVariant
from perfkit.harness.check.judge import Fault
from perfkit.harness.check.staging import LOADED, Buffers
from perfkit.harness.exceptions import explained
from perfkit.harness.timing import rotation
from perfkit.harness.timing.kept_arrays import device_extent, kept_arrays
from perfkit.harness.timing.sampler import Sampler, Series, WaitsOnHost
from perfkit.runs.records import ConditionsRecord, KeptRecord, SeriesRecord
from perfkit.spec import HOST_MODES, MODES, Conditions, Mode, Options

BLOCKS = 8
LAUNCHES = 64
# The driver's queue is finite, and behind the blocking kernel a full one would block the host.
HELD_LAUNCHES = 32
# A slow kernel gets fewer launches in a sample, so that a sample takes at most about this long.
SAMPLE_US = 4500
# A launch that is slower than this does not notice whether its buffers are new.
FIRST_TOUCH_US = 100_000
# Kept arrays matter from this size on, and from this share of the case's bytes.
KEPT_BYTES = 64 << 10
KEPT_SHARE = 0.01
CONDITIONS_INTERVAL_S = 0.1
WAITS = "it waits on the host, so only `solo` and `batched` can time it"


class Rounds:
    """The timing of one case. `fewest_bytes` is the least that any of the variants moves."""

    def __init__(
        self,
        device: Device,
        variants: Sequence[CheckedVariant],
        fewest_bytes: int,
        options: Options,
        log: CaseLog,
    ) -> None:
        self._device = device
        self._options = options
        self._log = log
        self._shuffler = random.Random(repr((options.seed, log.key)))
        self._last_orders: dict[Mode, list[Series]] = {}
        on_card = [each for each in variants if each.clock != "host" and "cold" in options.modes]
        self._kept = {each.name: self._find_kept(each, fewest_bytes) for each in on_card}
        # A variant's series leave this list if it fails while it is timed.
        self._series = list(self._plan(variants, self._cold_copies(variants, fewest_bytes)))

    def _find_kept(self, variant: CheckedVariant, case_bytes: int) -> list[object]:
        """The arrays that it keeps on the card, if finding them in L2 could change its time."""
        binding = variant.binding
        rotated = [device_extent(w.array) for w in binding.case.weights(binding.variant).values()]
        found = {
            (address, nbytes): named
            for (address, nbytes), named in kept_arrays(binding.variant.fn).items()
            if self._device.is_users_memory(address)
            and not any(0 <= address - start < size for start, size in filter(None, rotated))
        }
        total = sum(nbytes for _, nbytes in found)
        cached = min(total, self._device.card.cache_bytes)
        if cached < max(KEPT_BYTES, KEPT_SHARE * case_bytes) or _fitting(variant) == 1:
            return []
        name, _ = found[max(found, key=lambda extent: extent[1])]
        record = KeptRecord(
            record="kept", **self._log.key, variant=variant.name, name=name, bytes=total
        )
        self._log.emit(record)
        return [array for _, array in found.values()]

    def _cold_copies(self, variants: Sequence[CheckedVariant], fewest_bytes: int) -> int:
        operands = [operand for each in variants for operand in each.binding.operands.values()]
        one_copy = sum({operand.key: operand.layout.size for operand in operands}.values())
        wanted = rotation.cold_copies(self._device, fewest_bytes)
        # Two blocks' buffers exist at once, and results may take as much again.
        room = self._device.free_bytes() // (4 * max(one_copy, 1))
        return max(min(wanted, room, LAUNCHES), 1)

    def _plan(self, variants: Sequence[CheckedVariant], cold_copies: int) -> Iterator[Series]:
        modes = list(self._options.modes)
        clocks = {variant.clock for variant in variants}
        # A variant that no GPU clock can time still needs a mode that it shares with the others.
        if "host" in clocks and not set(modes) & set(HOST_MODES):
            modes.append("batched")
        for mode in modes:
            for variant in variants:
                if mode in HOST_MODES:
                    yield Series(variant, mode, "host", 1 if mode == "solo" else LAUNCHES)
                    continue
                if variant.clock == "host":
                    self._log.emit({**self._log.skip(WAITS), "variant": variant.name, "mode": mode})
                    continue
                # A ratio never mixes clocks, so all get `flushed` or `held` if one needs it.
                kept = self._kept.get(variant.name, [])
                if mode == "cold" and any(self._kept.values()):
                    yield Series(variant, mode, "flushed", 1, 1, "held" not in clocks, kept)
                    if kept:
                        continue
                for clock in sorted({variant.clock} | (clocks & {"held"})):
                    in_graph = clock == "graph"
                    launches = min(_fitting(variant), LAUNCHES if in_graph else HELD_LAUNCHES)
                    copies = min(cold_copies, launches) if mode == "cold" else 1
                    yield Series(variant, mode, clock, launches, copies, in_graph, kept)

    def run(self) -> None:
        blocks = np.array_split(range(self._options.rounds), min(BLOCKS, self._options.rounds))
        conditions = []
        last_asked = -math.inf
        for block, rounds in enumerate(blocks):
            if not self._series:
                break
            copies = max(series.copies for series in self._series)
            # `buffers` holds the last block's memory until the new is loaded. If it were freed
            # first, the allocator would hand back the same addresses.
            renewed = Buffers(self._device, copies, self._shuffler)
            self._load(renewed)
            buffers = renewed
            for mode in MODES:
                self._time_mode(mode, block, len(rounds), buffers)
            if time.monotonic() - last_asked > CONDITIONS_INTERVAL_S:
                conditions.append(self._device.conditions())
                last_asked = time.monotonic()
        if any(conditions):
            self._log.emit(self._worst(conditions))

    def _load(self, buffers: Buffers) -> None:
        bindings = dict.fromkeys(series.checked.binding for series in self._series)
        loads = (each.loads(buffers, buffers.copies, "scratch", *LOADED) for each in bindings)
        self._device.copy(list({job for jobs in loads for job in jobs}))

    def _time_mode(self, mode: Mode, block: int, rounds: int, buffers: Buffers) -> None:
        chosen = [series for series in self._series if series.mode == mode]
        samplers: dict[Series, Sampler] = {}
        samples: list[tuple[int, float]] = []
        with ExitStack() as stack:
            stack.callback(self._record, mode, block, chosen, samples)
            for series in self._shuffled(chosen):
                with self._blaming(series, buffers):
                    samplers[series] = stack.enter_context(closing(Sampler(series, buffers)))
            for series in self._shuffled(chosen):
                self._warm_up(series, samplers[series], block, buffers)
            for _ in range(rounds):
                for series in self._next_order(mode, chosen):
                    with self._blaming(series, buffers):
                        samples.append((chosen.index(series), samplers[series].sample()))

    def _warm_up(self, series: Series, sampler: Sampler, block: int, buffers: Buffers) -> None:
        """The first launches on new buffers are slow. A graph has had those when it was made."""
        deadline = time.monotonic() + (self._options.warmup if block == 0 else 0)
        untouched = not series.in_graph and series.checked.host_us < FIRST_TOUCH_US
        while series in self._series and (untouched or time.monotonic() < deadline):
            untouched = False
            with self._blaming(series, buffers):
                sampler.sample()

    def _shuffled(self, chosen: list[Series]) -> Iterator[Series]:
        return self._remaining(self._shuffler.sample(chosen, len(chosen)))

    def _next_order(self, mode: Mode, chosen: list[Series]) -> Iterator[Series]:
        """Every second round reverses the last, so each of any two series goes first as often."""
        if last := self._last_orders.pop(mode, None):
            return self._remaining(last[::-1])
        order = self._last_orders[mode] = self._shuffler.sample(chosen, len(chosen))
        return self._remaining(order)

    def _remaining(self, order: list[Series]) -> Iterator[Series]:
        return (series for series in order if series in self._series)

    def _record(
        self, mode: Mode, block: int, chosen: list[Series], samples: list[tuple[int, float]]
    ) -> None:
        if not samples:
            return
        series = [
            SeriesRecord(
                variant=s.checked.name, clock=s.clock, launches=s.launches, copies=s.copies
            )
            for s in chosen
        ]
        self._log.emit(
            {
                "record": "timing",
                **self._log.key,
                "mode": mode,
                "block": block,
                "series": series,
                "samples": [(index, float(f"{us:.6g}")) for index, us in samples],
            }
        )

    @contextmanager
    def _blaming(self, series: Series, buffers: Buffers) -> Iterator[None]:
        """Whatever goes wrong inside takes this variant out, and the others go on."""
        name = series.checked.name
        try:
            with self._log.running(name):
                yield
        except WaitsOnHost:
            self._series.remove(series)
            skip = self._log.skip(WAITS)
            self._log.emit({**skip, "variant": name, "mode": series.mode, "clock": series.clock})
        except (Exception, SystemExit) as error:
            self._series = [each for each in self._series if each.checked is not series.checked]
            what = str(error) if isinstance(error, Fault) else f"it raised {explained(error)}"
            reason = f"right at the gate, but not while it was timed ({series.mode}): {what}"
            if series.checked.binding.variant.library == "torch" and is_out_of_memory(error):
                self._log.skipped(name, f"out of memory: {describe(error, 120)}")
            else:
                self._log.failed(name, reason, error.metrics if isinstance(error, Fault) else None)
            self._device.synchronize()
            self._load(buffers)

    def _worst(self, conditions: list[Conditions]) -> ConditionsRecord:
        """The most other processes on the card, its lowest clock, and every cause of throttling."""
        others = [count for each in conditions if (count := each.get("others")) is not None]
        clocks = [mhz for each in conditions if (mhz := each.get("sm_mhz")) is not None]
        return {
            "record": "conditions",
            **self._log.key,
            "throttled": sorted({why for each in conditions for why in each.get("throttled", ())}),
            "others": max(others, default=None),
            "sm_mhz": min(clocks, default=None),
            "unseen": next(filter(None, (each.get("unseen") for each in conditions)), None),
        }


def _fitting(variant: CheckedVariant) -> int:
    return rotation.fitting_launches(SAMPLE_US, variant.device_us)
