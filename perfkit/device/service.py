"""The kernels that the harness itself runs: to restore, check, hold, and measure the roofs."""

from numba import cuda

from perfkit.device import ptx
from perfkit.device.kernel import Floats, Kernel, Longs, specialized
from perfkit.device.ptx import f32

THREADS = 256
# Each thread of `stream_bytes` moves this many runs of 16 bytes.
RUNS = 4
TILE_BYTES = THREADS * RUNS * 16
CHAINS = 8
FMAS_PER_STEP = CHAINS * 16


@specialized
def run_jobs(compare: bool) -> Kernel:
    """Copies or compares. A job is four integers: target, source, bytes, first difference.

    Grid row y does job y. Aligned jobs go 16 bytes at a time, and what remains goes by bytes.

    Comparing also unpins the target in L2. A load may ask that its line be evicted last, as those
    of `torch.compile` do. Such a line outlasts any flush, and would serve the next variant's `cold`
    sample. The driver's cuCtxResetPersistingL2Cache is no remedy: it slows every later launch.
    """

    def kernel(jobs: Longs) -> None:
        job = 4 * cuda.blockIdx.y
        target, source, nbytes = jobs[job], jobs[job + 1], jobs[job + 2]
        thread = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        step = cuda.gridDim.x * THREADS
        whole = nbytes & -16 if (target | source) & 15 == 0 else 0
        for at in range(16 * thread, whole, 16 * step):
            low, high = ptx.read16(source + at)
            if compare:
                other_low, other_high = ptx.read16(target + at)
                if (target + at) & 127 == 0 and at + 128 <= whole:
                    ptx.unpin(target + at)
                if low != other_low or high != other_high:
                    byte = at
                    while byte < at + 15 and (
                        ptx.read_byte(source + byte) == ptx.read_byte(target + byte)
                    ):
                        byte += 1
                    ptx.lower_to(jobs, job + 3, byte)
                    return
            else:
                ptx.write16(target + at, low, high)
        for at in range(whole + thread, nbytes, step):
            value = ptx.read_byte(source + at)
            if not compare:
                ptx.write_byte(target + at, value)
            elif value != ptx.read_byte(target + at):
                ptx.lower_to(jobs, job + 3, at)
                return

    return Kernel(kernel, THREADS)


@specialized
def hold() -> Kernel:
    """Keeps its stream busy until the host sets byte 0 at `flags`, or sets byte 1 and gives up."""

    def kernel(flags: int, patience_ns: int) -> None:
        start = ptx.nanoseconds()
        while ptx.read_byte(flags) == 0:
            if ptx.nanoseconds() - start > patience_ns:
                ptx.write_byte(flags + 1, 1)
                return

    return Kernel(kernel, 1)


@specialized
def pause() -> Kernel:
    def kernel(duration_ns: int) -> None:
        start = ptx.nanoseconds()
        while ptx.nanoseconds() - start < duration_ns:
            pass

    return Kernel(kernel, 1)


@specialized
def empty(pdl: bool) -> Kernel:
    def kernel() -> None:
        if pdl:
            ptx.let_next_start()
            ptx.wait_for_previous()

    return Kernel(kernel, 32, pdl=pdl)


@specialized
def scramble() -> Kernel:
    """Fills a tile a block with varied bits: zeros toggle no wires, and can move faster."""

    def kernel(target: int) -> None:
        for run in range(RUNS):
            at = cuda.blockIdx.x * TILE_BYTES + (run * THREADS + cuda.threadIdx.x) * 16
            bits = ptx.i64(at + 1) * 0x1E3779B97F4A7C15
            ptx.write16(target + at, bits ^ (bits >> 29), bits * 0x2545F4914F6CDD1D)

    return Kernel(kernel, THREADS)


@specialized
def stream_bytes(copy: bool, runs: int) -> Kernel:
    """Block x reads tile x, of `runs` x 4 KiB, and may copy it. Each grid row does so again."""
    words = 2 * runs

    def kernel(target: int, source: int) -> None:
        held = cuda.local.array(words, ptx.i64)
        first = (cuda.blockIdx.x * runs * THREADS + cuda.threadIdx.x) * 16
        for run in range(runs):
            held[2 * run], held[2 * run + 1] = ptx.read16(source + first + run * THREADS * 16)
        if copy:
            for run in range(runs):
                ptx.write16(target + first + run * THREADS * 16, held[2 * run], held[2 * run + 1])
        else:
            # The assembler drops a load whose value has no use. This store almost never happens.
            mixed = 0
            for word in range(words):
                mixed ^= held[word]
            if mixed == 0x5EED5EED5EED5EED:
                ptx.write16(target, mixed, mixed)

    return Kernel(kernel, THREADS)


@specialized
def multiply_add() -> Kernel:
    """`steps` x FMAS_PER_STEP fused multiply-adds a thread, in independent chains."""

    def kernel(out: Floats, factor: float, steps: int) -> None:
        chains = cuda.local.array(CHAINS, f32)
        for chain in range(CHAINS):
            chains[chain] = f32(cuda.threadIdx.x + chain)
        for _ in range(steps):
            for at in range(FMAS_PER_STEP):
                chains[at % CHAINS] = ptx.fma(chains[at % CHAINS], factor, f32(1))
        total = f32(0)
        for chain in range(CHAINS):
            total += chains[chain]
        out[cuda.blockIdx.x * THREADS + cuda.threadIdx.x] = total

    return Kernel(kernel, THREADS)


def kernels(arch: int) -> list[Kernel]:
    """All of them that this architecture can run."""
    streams = [stream_bytes(copy, runs) for copy in (False, True) for runs in (1, RUNS)]
    every = [run_jobs(False), run_jobs(True), hold(), pause(), scramble()]
    every += [empty(False), empty(True)]
    return [kernel for kernel in [*every, *streams, multiply_add()] if not kernel.why_not(arch)]
