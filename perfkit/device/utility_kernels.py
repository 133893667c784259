"""The harness's own kernels, which copy and compare memory, block a stream, and measure roofs."""

from perfkit.device.base import Device
from perfkit.driver import Memory
from perfkit.lang import Floats, Kernel, Longs, ceil_div, cuda, f32, i64, ptx, specialized

THREADS = 256
# Each thread of `stream_bytes` moves this many vectors of 16 bytes.
VECTORS = 4
TILE_BYTES = THREADS * VECTORS * 16
CHAINS = 8
FMAS_PER_STEP = CHAINS * 16
# These are the two bytes through which the host and `block_stream` signal to each other.
RELEASED = 0
TIMED_OUT = 1


@specialized
def copy_or_compare(compare: bool) -> Kernel:
    """Copies or compares. A job is four integers: target, source, bytes, first difference.

    Grid row y does job y. Aligned jobs go 16 bytes at a time, and what remains goes by bytes.

    Comparing also removes `evict_last` from the target's L2 lines. `torch.compile` often loads
    with that priority, and such a line would outlast the flush and serve the next variant's `cold`
    sample. The driver's cuCtxResetPersistingL2Cache is no remedy, as it slows every later launch.
    """

    def kernel(jobs: Longs) -> None:
        job = 4 * cuda.blockIdx.y
        target, source, nbytes = jobs[job], jobs[job + 1], jobs[job + 2]
        thread = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        step = cuda.gridDim.x * THREADS
        whole = nbytes & -16 if (target | source) & 15 == 0 else 0
        for at in range(16 * thread, whole, 16 * step):
            low, high = ptx.ld_cg_v2_b64(source + at)
            if compare:
                other_low, other_high = ptx.ld_cg_v2_b64(target + at)
                if (target + at) & 127 == 0 and at + 128 <= whole:
                    ptx.applypriority_evict_normal(target + at)
                if low != other_low or high != other_high:
                    byte = at
                    while byte < at + 15 and (
                        ptx.ld_volatile_u8(source + byte) == ptx.ld_volatile_u8(target + byte)
                    ):
                        byte += 1
                    ptx.red_min_u64(jobs, job + 3, byte)
                    return
            else:
                ptx.st_v2_b64(target + at, low, high)
        for at in range(whole + thread, nbytes, step):
            value = ptx.ld_volatile_u8(source + at)
            if not compare:
                ptx.st_volatile_u8(target + at, value)
            elif value != ptx.ld_volatile_u8(target + at):
                ptx.red_min_u64(jobs, job + 3, at)
                return

    return Kernel(kernel, THREADS)


@specialized
def block_stream() -> Kernel:
    """The blocking kernel spins until the host sets flags[RELEASED], or until it times out."""

    def kernel(flags: int, timeout_ns: int) -> None:
        start = ptx.globaltimer()
        while ptx.ld_volatile_u8(flags + RELEASED) == 0:
            if ptx.globaltimer() - start > timeout_ns:
                ptx.st_volatile_u8(flags + TIMED_OUT, 1)
                return

    return Kernel(kernel, 1)


@specialized
def pause() -> Kernel:
    def kernel(duration_ns: int) -> None:
        start = ptx.globaltimer()
        while ptx.globaltimer() - start < duration_ns:
            pass

    return Kernel(kernel, 1)


@specialized
def empty(pdl: bool) -> Kernel:
    def kernel() -> None:
        if pdl:
            ptx.griddepcontrol_launch_dependents()
            ptx.griddepcontrol_wait()

    return Kernel(kernel, 32, pdl=pdl)


@specialized
def fill_varied() -> Kernel:
    """Each block fills a tile with varied bits. Zeros toggle no wires, and so can move faster."""

    def kernel(target: int) -> None:
        for vector in range(VECTORS):
            at = cuda.blockIdx.x * TILE_BYTES + (vector * THREADS + cuda.threadIdx.x) * 16
            bits = i64(at + 1) * 0x1E3779B97F4A7C15
            ptx.st_v2_b64(target + at, bits ^ (bits >> 29), bits * 0x2545F4914F6CDD1D)

    return Kernel(kernel, THREADS)


@specialized
def stream_bytes(copy: bool, vectors: int) -> Kernel:
    """Block x reads tile x, of `vectors` x 4 KiB, and may copy it. Each grid row does so again."""
    words = 2 * vectors

    def kernel(target: int, source: int) -> None:
        loaded = cuda.local.array(words, i64)
        first = (cuda.blockIdx.x * vectors * THREADS + cuda.threadIdx.x) * 16
        for vector in range(vectors):
            loaded[2 * vector], loaded[2 * vector + 1] = ptx.ld_cg_v2_b64(
                source + first + vector * THREADS * 16
            )
        if copy:
            for vector in range(vectors):
                ptx.st_v2_b64(
                    target + first + vector * THREADS * 16,
                    loaded[2 * vector],
                    loaded[2 * vector + 1],
                )
        else:
            # ptxas drops a load whose value has no use. This store almost never happens.
            mixed = 0
            for word in range(words):
                mixed ^= loaded[word]
            if mixed == 0x5EED5EED5EED5EED:
                ptx.st_v2_b64(target, mixed, mixed)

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


def allocate_varied(device: Device, nbytes: int, stream: int) -> Memory:
    """Allocates at least `nbytes`, in whole tiles, and fills them with varied bits."""
    tiles = ceil_div(nbytes, TILE_BYTES)
    memory = device.allocate(tiles * TILE_BYTES)
    fill_varied().over(tiles, memory.address).bind(stream)()
    return memory


def kernels(arch: int) -> list[Kernel]:
    """Those that this architecture can run."""
    streams = [stream_bytes(copy, vectors) for copy in (False, True) for vectors in (1, VECTORS)]
    every = [copy_or_compare(False), copy_or_compare(True), block_stream(), pause(), fill_varied()]
    every += [empty(False), empty(True)]
    return [kernel for kernel in [*every, *streams, multiply_add()] if not kernel.why_not(arch)]
