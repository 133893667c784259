"""Measures what the card can do at best. Each roof is the fastest of a few plain kernels."""

import statistics
from collections.abc import Iterator
from contextlib import closing

from perfkit.device import tensor_roof, utility_kernels
from perfkit.device.base import Device, GpuClocks, Roof
from perfkit.device.utility_kernels import FMAS_PER_STEP, THREADS, VECTORS
from perfkit.driver import Work
from perfkit.lang import Launch

SAMPLES = 9
WARMUP_SAMPLES = 2
EMPTY_LAUNCHES = 64
# This is large enough that neither L2 nor a launch's ramp shows in the rate.
DRAM_BYTES = 2 << 30
FMA_STEPS = 512
BLOCKS_PER_SM = 8


def measure(device: Device, clocks: GpuClocks, stream: int) -> list[Roof]:
    card = device.card
    size = min(DRAM_BYTES, device.free_bytes() // 4)
    memory = utility_kernels.allocate_varied(device, size, stream)
    # Only a quarter of L2 is used, because some cards keep a line in each of two partitions.
    cached = card.cache_bytes // 4
    wave = card.processors * BLOCKS_PER_SM
    fmas = wave * THREADS * FMA_STEPS * FMAS_PER_STEP

    def streaming(copy: bool, nbytes: int) -> Iterator[tuple[int, Launch]]:
        """Launches that pass over the first `nbytes` again and again, with the bytes they move."""
        passes = max(min(memory.nbytes // nbytes, 1024), 1)
        for vectors in (1, VECTORS):
            tile_traffic = vectors * THREADS * (32 if copy else 16)
            tiles = nbytes // tile_traffic
            target = memory.address + (tiles * tile_traffic // 2 if copy else 0)
            kernel = utility_kernels.stream_bytes(copy, vectors)
            launch = kernel.over((tiles, passes), target, memory.address)
            yield tiles * tile_traffic * passes, launch

    candidates = {
        "dram_read": [*streaming(False, memory.nbytes)],
        "dram_copy": [*streaming(True, memory.nbytes)],
        "l2": [*streaming(False, cached), *streaming(True, cached)],
        "fp32": [(2 * fmas, utility_kernels.multiply_add().over(wave, memory, 0.999, FMA_STEPS))],
    }
    for unit, operations, launch in tensor_roof.launches(card, memory):
        candidates.setdefault(unit, []).append((operations, launch))
    # Other traffic can hold DRAM back for a while, and honest kernels would then pass its roofs. So
    # those are tried both first and last.
    tried: dict[str, list[Roof]] = {name: [] for name in candidates}
    for name in (*candidates, "dram_read", "dram_copy"):
        for work, launch in candidates[name]:
            tried[name].append(Roof(name, work, _in_graph(clocks, launch.bind(stream), 2)))
    roofs = [max(each, key=_rate) for each in tried.values()]
    return roofs + list(_empty_launches(device, clocks, stream))


def _rate(roof: Roof) -> float:
    return roof.work / statistics.median(roof.us)


def _repeated(work: Work, count: int) -> Work:
    def repeat() -> None:
        for _ in range(count):
            work()

    return repeat


def _in_graph(clocks: GpuClocks, work: Work, count: int) -> list[float]:
    samples = []
    with closing(clocks.capture(_repeated(work, count))) as graph:
        for _ in range(WARMUP_SAMPLES + SAMPLES):
            graph()
            clocks.pause()
            samples.append(clocks.time_events(graph) / count)
    return samples[WARMUP_SAMPLES:]


def _empty_launches(device: Device, clocks: GpuClocks, stream: int) -> Iterator[Roof]:
    plain = utility_kernels.empty(False).over(1).bind(stream)
    yield Roof("launch_graph", 0, _in_graph(clocks, plain, EMPTY_LAUNCHES))
    with_pdl = utility_kernels.empty(True)
    if not with_pdl.why_not(device.card.arch):
        overlapped = with_pdl.over(1).bind(stream)
        yield Roof("launch_pdl", 0, _in_graph(clocks, overlapped, EMPTY_LAUNCHES))
    batch = _repeated(plain, EMPTY_LAUNCHES)
    times = [device.time_host(batch) / EMPTY_LAUNCHES for _ in range(SAMPLES)]
    yield Roof("launch_batched", 0, times)
    yield Roof("launch_solo", 0, [device.time_host(plain) for _ in range(4 * SAMPLES)])
