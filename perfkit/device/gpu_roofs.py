"""Measures what the card can do at best. Each roof is the fastest of a few plain kernels."""

import statistics
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING

from perfkit.device import service, tensor_roof
from perfkit.device.base import Roof, Work
from perfkit.device.kernel import Launch

if TYPE_CHECKING:
    from perfkit.device.gpu import Gpu

SAMPLES = 9
LAUNCHES = 64
# Large enough that neither L2 nor a launch's ramp shows in the rate.
DRAM_BYTES = 2 << 30
FMA_STEPS = 512


def measure(gpu: "Gpu") -> list[Roof]:
    memory = gpu.scrambled(min(DRAM_BYTES, gpu.free_bytes() // 4))
    # A quarter of L2: some cards keep a line in each of two partitions.
    cached = gpu.card.cache_bytes // 4
    resident = gpu.card.processors * 8
    fmas = resident * service.THREADS * FMA_STEPS * service.FMAS_PER_STEP
    arithmetic = service.multiply_add().over(resident, memory, 0.999, FMA_STEPS)

    def streaming(copy: bool, nbytes: int) -> Iterator[tuple[int, Launch]]:
        passes = max(min(memory.nbytes // nbytes, 1024), 1)
        for runs in (1, service.RUNS):
            tile = runs * service.THREADS * 16 * (1 + copy)
            tiles = nbytes // tile
            target = memory.address + (tiles * tile // 2 if copy else 0)
            kernel = service.stream_bytes(copy, runs)
            yield tiles * tile * passes, kernel.over((tiles, passes), target, memory.address)

    candidates = {
        "dram_read": [*streaming(False, memory.nbytes)],
        "dram_copy": [*streaming(True, memory.nbytes)],
        "l2": [*streaming(False, cached), *streaming(True, cached)],
        "fp32": [(2 * fmas, arithmetic)],
    }
    for unit in tensor_roof.UNITS:
        if loops := tensor_roof.launches(gpu.card, memory, unit):
            candidates[unit] = loops
    roofs = []
    for name, launches in candidates.items():
        tried = [Roof(name, n, _in_graph(gpu, each.bind(gpu.stream), 2)) for n, each in launches]
        roofs.append(max(tried, key=lambda roof: roof.work / statistics.median(roof.us)))
    return roofs + list(_empty_launches(gpu))


def _repeated(work: Work, count: int) -> Work:
    def repeat() -> None:
        for _ in range(count):
            work()

    return repeat


def _in_graph(gpu: "Gpu", work: Work, count: int) -> list[float]:
    samples = []
    with closing(gpu.capture(_repeated(work, count))) as graph:
        for _ in range(SAMPLES + 2):
            graph()
            gpu.pause()
            samples.append(gpu.time_events(graph) / count)
    return samples[2:]


def _empty_launches(gpu: "Gpu") -> Iterator[Roof]:
    go = service.empty(False).over(1).bind(gpu.stream)
    yield Roof("launch_graph", 0, _in_graph(gpu, go, LAUNCHES))
    if not (overlapped := service.empty(True)).why_not(gpu.card.arch):
        yield Roof("launch_pdl", 0, _in_graph(gpu, overlapped.over(1).bind(gpu.stream), LAUNCHES))
    batch = _repeated(go, LAUNCHES)
    yield Roof("launch_batched", 0, [gpu.time_host(batch) / LAUNCHES for _ in range(SAMPLES)])
    yield Roof("launch_solo", 0, [gpu.time_host(go) for _ in range(4 * SAMPLES)])
