"""The rules that look for a flaw in one kernel. docs/why.md gives each in words.

A rule starts from a count that is worse than its ideal, since counts are dependable. It then
estimates the share of the kernel's time that the flaw costs, from what the warps wait for and
from how busy the units are. A flaw in something that does not hold the kernel up costs little.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from perfkit.profile.occupancy import WARP

# A count must be this many times its ideal.
EXCESS = 1.5
# A unit that is this busy is as good as saturated.
SATURATED = 0.8
# One stall or one unit holds a kernel up if it has this share of the time.
MOSTLY = 0.7
# This many warps on an SM, or this share of its warps, hide most of the memory's latency.
ENOUGH_WARPS = 16
ENOUGH_OCCUPANCY = 0.6
LOW_OCCUPANCY = 0.4
# An excess sector costs its SM at most about this many cycles.
CYCLES_PER_SECTOR = 4
SECTOR_BYTES = 32
MEMORY_STALLS = ("long_scoreboard", "lg_throttle", "tex_throttle", "drain")
OCCUPANCY_ADVICE = {
    "registers": "Keep fewer values live in each thread, or cap the registers.",
    "shared memory": "Use less shared memory in a block, or give the block more threads.",
    "block size": "Give each block at least 128 threads.",
    "warps": "Choose a block size that divides the SM's threads.",
}


class Flaw(NamedTuple):
    """`share` is of the kernel's time. The worst line by the count `located_by` shows it."""

    kind: str
    share: float
    evidence: str
    advice: str
    located_by: str = ""


@dataclass(frozen=True)
class Profile:
    """All that is known of one kernel of one variant.

    launch: its row of `run.kernels`.
    metrics: its counters, which are empty without ncu.
    roof_share: the variant's, which stands in for its busiest unit without ncu.
    problem_bytes: the traffic that the whole problem needs.
    """

    launch: Mapping[str, Any]
    metrics: Mapping[str, float]
    processors: int
    roof_share: float
    problem_bytes: float
    needs_float64: bool

    def count(self, *names: str) -> float:
        values = (self.metrics.get(name, 0) for name in names)
        return sum(value for value in values if not math.isnan(value))

    def stalled(self, *reasons: str) -> float:
        return self.count(*(f"stall_{reason}" for reason in reasons))

    def busy(self, unit: str) -> float:
        """How busy a unit inside the SMs is, while its SM has work."""
        return (
            self.count(f"busy_{unit}") * self.count("cycles") / (self.count("active_cycles") or 1)
        )

    def per_cycle(self, count: float) -> float:
        return count / self.processors / (self.count("active_cycles") or math.inf)

    @property
    def held_by_memory(self) -> float:
        return min(max(self.stalled(*MEMORY_STALLS), self.busy("l1"), self.count("busy_l2")), 1)

    @property
    def headroom(self) -> float:
        """How far the card's busiest unit is from being saturated, from 0 to 1."""
        units = [self.count(name) for name in self.metrics if name.startswith("busy_")]
        return max(1 - max([*units, self.roof_share]) / SATURATED, 0)


def uncoalesced(kernel: Profile) -> Flaw | None:
    counts = {
        kind: (kernel.count(f"{kind}_sectors"), kernel.count(f"ideal_{kind}_sectors"))
        for kind in ("load", "store")
    }
    kind = max(counts, key=lambda each: counts[each][0] - counts[each][1])
    sectors, ideal = counts[kind]
    if not ideal or sectors < EXCESS * ideal:
        return None
    excess = sum(own - least for own, least in counts.values())
    wasted = excess / kernel.count("load_sectors", "store_sectors", "local_sectors")
    share = min(wasted * kernel.held_by_memory, kernel.per_cycle(CYCLES_PER_SECTOR * excess))
    words = "Loads fetch" if kind == "load" else "Stores touch"
    evidence = f"{words} {sectors / ideal:.1f} times the sectors that they use"
    advice = "Give neighbouring threads neighbouring addresses."
    return Flaw("uncoalesced", share, evidence, advice, f"excess_{kind}_sectors")


def bank_conflicts(kernel: Profile) -> Flaw | None:
    wavefronts, ideal = kernel.count("wavefronts"), kernel.count("ideal_wavefronts")
    if not ideal or wavefronts < EXCESS * ideal:
        return None
    evidence = f"Shared memory takes {wavefronts / ideal:.1f} times the wavefronts that it needs"
    advice = "Pad or swizzle the array, so that a warp's threads use different banks."
    share = kernel.per_cycle(wavefronts - ideal)  # An SM serves one wavefront in a cycle.
    return Flaw("bank_conflicts", share, evidence, advice, "excess_wavefronts")


def occupancy(kernel: Profile) -> Flaw | None:
    launch = kernel.launch
    limit = launch["limited_by"]
    resident = launch["occupancy"]
    if limit == "block size":  # Such blocks also end faster than an SM can start them.
        resident = min(resident, kernel.count("achieved_occupancy") or resident)
    if resident > LOW_OCCUPANCY or launch["waves"] <= 1:
        return None
    causes = {
        "registers": f"{launch['registers']} registers a thread",
        "shared memory": f"{launch['shared_bytes']:,} bytes of shared memory a block",
    }
    cause = causes.get(limit, f"blocks of {math.prod(launch['block'])} threads")
    evidence = f"With {cause}, only {resident:.0%} of an SM's warps are resident"
    share = (1 - resident / ENOUGH_OCCUPANCY) * kernel.headroom
    return Flaw("occupancy", share, evidence, OCCUPANCY_ADVICE.get(limit, ""))


def small_grid(kernel: Profile) -> Flaw | None:
    blocks, threads = (math.prod(kernel.launch[name]) for name in ("grid", "block"))
    used = min(blocks, kernel.processors)
    warps = blocks * math.ceil(threads / WARP) / used
    filled = used / kernel.processors * min(warps / ENOUGH_WARPS, 1)
    if kernel.launch["waves"] > 1 or filled > 0.5:
        return None
    evidence = (
        f"A grid of {blocks:,} block{'s' * (blocks > 1)} of {threads} threads gives "
        f"{used} of the {kernel.processors} SMs {warps:.3g} warp{'s' * (warps > 1)} each"
    )
    advice = "Split the work over more blocks and threads, along a reduced axis if need be."
    return Flaw("small_grid", (1 - filled) * kernel.headroom, evidence, advice)


def divergence(kernel: Profile) -> Flaw | None:
    idle = kernel.count("idle_threads") / WARP / (kernel.count("instructions") or math.inf)
    if 1 - idle > 1 / EXCESS:
        return None
    evidence = f"An instruction runs with {WARP * (1 - idle):.1f} of its warp's {WARP} threads"
    if (threads := math.prod(kernel.launch["block"])) < WARP:
        advice = f"A block has only {threads} threads. Make that a multiple of {WARP}."
        return Flaw("divergence", idle, evidence, advice)
    advice = "Give the threads of a warp the same branches, and loops of the same length."
    share = idle * (1 - kernel.stalled(*MEMORY_STALLS))
    return Flaw("divergence", share, evidence, advice, "idle_threads")


def spills(kernel: Profile) -> Flaw | None:
    launch = kernel.launch
    local = kernel.count("local_sectors")
    evidence = f"A thread has {launch['spill_bytes']:,} bytes of local memory"
    evidence += f" beside its {launch['registers']} registers"
    advice = "Allow more registers, keep fewer values live, and index local arrays by constants."
    if not kernel.metrics and launch["spill_bytes"] >= 4 * launch["registers"]:
        return Flaw("spills", kernel.headroom / 2, evidence, advice)
    if not local:
        return None
    of_all = local / kernel.count("local_sectors", "load_sectors", "store_sectors")
    share = min(of_all * kernel.held_by_memory, kernel.per_cycle(CYCLES_PER_SECTOR * local))
    evidence += f", which takes {of_all:.0%} of the sectors that it moves"
    return Flaw("spills", share, evidence, advice, "local_sectors")


def float64(kernel: Profile) -> Flaw | None:
    of_all = kernel.count("float64_instructions") / (kernel.count("instructions") or math.inf)
    if kernel.needs_float64 or of_all < 0.01:
        return None
    # Conversions to and from float64 run on the slow pipe that NVIDIA calls XU.
    pipes = max(kernel.busy("fp64"), kernel.busy("xu") if of_all > 0.1 else 0)
    evidence = f"{of_all:.0%} of the instructions are in float64, and keep a pipe {pipes:.0%} busy"
    advice = "Make constants and sums float32: float32(0.5) in Numba, and 0.5f in C++."
    share = max(pipes, of_all * kernel.busy("issue")) * (1 - kernel.stalled(*MEMORY_STALLS))
    return Flaw("float64", share, evidence, advice, "float64_instructions")


def atomics(kernel: Profile) -> Flaw | None:
    count = kernel.count("atomic_instructions")
    at_atomics = kernel.count("atomic_samples") / (kernel.count("samples") or math.inf)
    # A warp's plain load takes about four sectors.
    per_load = 4 * count / (kernel.count("ideal_load_sectors") or 1)
    if per_load < 0.1 and at_atomics < 0.3:
        return None
    # A warp does not wait at an atomic whose result it ignores, but behind it in the queue.
    in_l2 = kernel.count("atomic_sectors") > 0
    behind = kernel.stalled(*(MEMORY_STALLS if in_l2 else ("mio_throttle", "short_scoreboard")))
    waiting = min(at_atomics + behind * min(per_load, 1), 1)
    evidence = f"Its warps run {count:,.0f} atomics, and spend {waiting:.0%} of their time waiting"
    advice = "Add up within a thread, a warp or a block first, and issue one atomic for all."
    unexplained = 1 - kernel.count("busy_dram") / SATURATED
    return Flaw("atomics", waiting * unexplained, evidence, advice, "atomic_instructions")


def repeated_loads(kernel: Profile) -> Flaw | None:
    """Extra traffic that the caches serve. `findings` looks for that which reaches DRAM."""
    sectors = kernel.count("ideal_load_sectors")
    times = SECTOR_BYTES * sectors / (kernel.problem_bytes or math.inf)
    busy = max(kernel.busy("l1"), kernel.count("busy_l2"))
    if times < 2 * EXCESS or busy < 0.6 or kernel.count("wavefronts") > sectors / 4:
        return None
    if kernel.count("load_sectors") > EXCESS * sectors:
        return None  # Those are the uncoalesced loads again.
    evidence = f"Loads take {times:.1f} times the problem's bytes, and keep a cache {busy:.0%} busy"
    advice = "Load each value once, and reuse it from registers or from shared memory."
    return Flaw("extra_traffic", (1 - 1 / times) * min(busy, 1), evidence, advice, "samples")


def latency(kernel: Profile) -> Flaw | None:
    waiting = kernel.stalled("long_scoreboard")
    if waiting < MOSTLY:
        return None
    evidence = (
        f"Warps wait for their loads {waiting:.0%} of the time, "
        f"and yet DRAM is only {kernel.count('busy_dram'):.0%} busy"
    )
    advice = "Keep more bytes in flight: load 16 at a time, or several values before using one."
    return Flaw("latency", waiting * kernel.headroom, evidence, advice, "samples")


def instructions(kernel: Profile) -> Flaw | None:
    issuing = kernel.busy("issue")
    if issuing < MOSTLY:
        return None
    evidence = f"Instruction issue is {issuing:.0%} busy"
    if kernel.problem_bytes:
        per_byte = WARP * kernel.count("instructions") / kernel.problem_bytes
        evidence += f", as threads run {per_byte:,.1f} instructions for each byte of the problem"
    advice = "Unless they are all the problem's own arithmetic, give each thread more elements."
    return Flaw("instructions", issuing * (1 - kernel.roof_share), evidence, advice, "samples")


Rule = Callable[[Profile], Flaw | None]
RULES: list[Rule] = [
    uncoalesced,
    bank_conflicts,
    occupancy,
    small_grid,
    divergence,
    spills,
    float64,
    atomics,
    repeated_loads,
]
# These name what holds a kernel up. Most flaws cause one of them, so they apply only without those.
LAST_RULES: list[Rule] = [latency, instructions]
