"""Chooses the tile configuration of a row operation from its shape.

The thresholds were tuned on an H200. `tools/tune_rows.py` shows what the rule gives up at a shape.

| rows | who takes one | why |
| --- | --- | --- |
| of a few elements, and very many | a thread takes several | Few blocks have to start. |
| ragged, and short or few | a few threads, by elements | Head and tail would be most of the work. |
| ragged, short and very many | the same, in shared memory | Global accesses stay 16 bytes wide. |
| up to 2,048 vectors | a part of a warp, a warp or a block | The row stays in registers. |
| longer, or long and few | a cluster | It stays in registers, and more SMs move it. |
| beyond a cluster's registers, and up to 3 | many blocks, twice | All SMs move it. |
| the same, and more | a cluster, in shared memory | Only what does not fit is read twice. |

A reduction keeps nothing, so it loops over a long row, and takes a cluster only if rows are few.
"""

from perfkit import driver
from perfkit.driver import PORTABLE_CLUSTER
from perfkit.driver.views import View
from perfkit.kernels.parts import operands, tiling, typed
from perfkit.kernels.parts.tiling import MAX_THREADS, Layout, Tiling, power_of_two
from perfkit.lang import ceil_div
from perfkit.lang.reductions import WARP

# Rounding up to one of these counts of vectors per thread keeps the specialisations few.
VECTOR_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16)
# A ragged row of fewer whole vectors than this is short.
SHORT_VECTORS = 5
# Up to this many elements, latency is all that counts. Ragged rows of up to this many columns are
# then faster by elements.
SMALL_ELEMENTS = 1 << 16
SMALL_COLS = 1024
# From this many bytes on, instructions count for more than latency, so threads take more vectors.
LARGE_BYTES = 2 << 20
# From this many elements on, ragged rows are staged up to these widths, by the elements' size.
STAGED_ELEMENTS = 4_000_000
STAGED_COLS = {4: 19, 2: 95}
# From this many rows on, they are packed up to these widths. A thread's vectors lie side by side,
# so with several of them its stores are poorly coalesced.
PACKED_ROWS = 1 << 17
PACKED_COLS_REDUCED = 4
PACKED_COLS_REWRITTEN = 2
# The card starts only about two blocks a nanosecond, so beyond this many they are made larger.
MANY_BLOCKS = 512
# Up to this many rows are few: each is better off with a cluster than with a block.
FEW_ROWS = 64
# A row of more vectors than this is too long for one block.
BLOCK_VECTORS = 2048
# Up to this many rows, clusters would leave so much of the card idle that two launches are faster.
TWO_LAUNCH_ROWS = 3
# Up to this many rows, every cluster of the largest size runs at once, even with large blocks.
ONE_WAVE_ROWS = 8
# Where tiles lie in shared memory, a thread takes this many vectors of each.
SHARED_TILE_VECTORS = 4


def for_reduction(x: View, out: View) -> Tiling:
    """For an operation that gives one value for each row."""
    if _packs(x, out, PACKED_COLS_REDUCED):
        return _packed(x)
    layout = tiling.widest_layout(x)
    # Nothing is written by elements, so staging pays only later, and only for short rows.
    if _is_short(x) and _stages(layout, 2 * STAGED_ELEMENTS, x):
        return _staged(x)
    if _by_elements(x, layout):
        return _elementwise(x, per_thread=8)
    vectors = _vectors(x, layout)
    if vectors <= 8 * WARP:  # A row that one warp can hold needs no barrier.
        threads_per_row = min(_threads_per_row(x, layout), WARP)
        threads = _block_size(x, threads_per_row)
    else:
        threads_per_row, threads = _reducing_blocks(x.shape[0], vectors)
    config = _covering(x, layout, threads_per_row, threads, max_vectors=8)
    return tiling.fitted_to(config._replace(streaming=layout != "scalar"), x)


def _reducing_blocks(rows: int, vectors: int) -> tuple[int, int]:
    """Returns the threads of a row and of a block. Clusters bring the grid to a wave or two."""
    wanted_threads = power_of_two(ceil_div(vectors, 4))
    is_very_long = vectors > 8 * BLOCK_VECTORS
    largest = _largest_cluster() if is_very_long else min(_largest_cluster(), PORTABLE_CLUSTER)
    wanted_blocks = 1024 if vectors > 16 * BLOCK_VECTORS else 256
    cluster = min(power_of_two(ceil_div(wanted_blocks, max(rows, 1))), largest)
    if vectors <= BLOCK_VECTORS or cluster == 1:
        return min(wanted_threads, 512), min(wanted_threads, 512)
    threads = 256 if vectors <= BLOCK_VECTORS * cluster else 512
    return min(threads * cluster, wanted_threads), threads


def for_rewriting(x: View, out: View, *weights: View, pdl: bool) -> Tiling:
    """For an operation that reduces each row, and then writes a row of the same length."""
    if _packs(x, out, PACKED_COLS_REWRITTEN):
        return _packed(x)
    layout = tiling.widest_layout(x, out, *weights)
    if _stages(layout, STAGED_ELEMENTS, x, out):
        return _staged(x)
    if _by_elements(x, layout):
        return _elementwise(x, per_thread=4)
    # A thread holds 32 floats, or with weights 4 vectors of both, within its 64 registers.
    width = tiling.width_of(x.dtype.name, layout)
    max_vectors = min(32 // width, 4 if weights and width > 1 else 8)
    # Blocks that read or write each other's parts of a row need the input to stay as it is.
    separate = not out.meets(x) and (out.shape[0] == 1 or operands.pitch(out) >= out.shape[1])
    config = _vectorized(x, layout, max_vectors, separate)
    config = tiling.fitted_to(config, x, out)
    # No-allocate loads do not suit `many` rows: L2 evicts their lines in favour of written ones,
    # and then writes back less evenly. Short rows share their lines.
    read_once = config.one_tile and config.spread == 1 and config.launch == "only"
    is_wide = width > 1 and config.threads_per_row > WARP
    return config._replace(streaming=read_once and is_wide and not (config.many or pdl))


def _vectorized(x: View, layout: Layout, max_vectors: int, separate: bool) -> Tiling:
    rows, cols = x.shape
    vectors = _vectors(x, layout)
    largest = _largest_cluster()

    def shared_by(threads_per_row: int, threads: int) -> Tiling:
        config = _covering(x, layout, threads_per_row, threads, max_vectors)
        # An SM takes longer to write a long row than DRAM takes to answer, so idle ones help.
        blocks = rows * config.blocks_per_row * config.vectors_per_thread
        spreads = separate and config.vectors_per_thread > 2 and 2 * blocks <= driver.processors()
        return config._replace(spread=config.vectors_per_thread) if spreads else config

    beyond_cluster = vectors > largest * 512 * max_vectors
    if separate and layout != "scalar" and beyond_cluster and rows <= TWO_LAUNCH_ROWS:
        threads_per_row = min(power_of_two(ceil_div(vectors, max_vectors)), 256 * 512)
        return _covering(x, layout, threads_per_row, 512, max_vectors)._replace(launch="second")
    if layout != "scalar" and (config := _in_shared_memory(x, layout, max_vectors)):
        return config
    if rows <= FEW_ROWS // 4 and vectors > 256 and cols <= 4096 and separate:
        # A spread row's threads hold only one vector of the weights, so they can take more of x.
        count = ceil_div(vectors, 128)
        if count <= 8 and 2 * rows * count <= driver.processors():
            return Tiling(x.dtype.name, layout, 128, count, 128, spread=count)
        threads = power_of_two(ceil_div(vectors, 4))
        return shared_by(threads, threads)
    if rows <= FEW_ROWS and vectors > 512 and cols > 4096 and largest > 1:
        threads = 128 if vectors <= 2048 else 256 if vectors <= 16384 else 512
        cluster = PORTABLE_CLUSTER if vectors <= 8192 else largest
        if vectors <= 16384 or rows <= 4:
            return shared_by(cluster * threads, threads)
    if vectors > BLOCK_VECTORS and largest > 1:
        wanted = power_of_two(ceil_div(vectors, max_vectors))
        threads = 256 if wanted <= 256 * largest else 512
        return shared_by(min(wanted, threads * largest), threads)
    largest_block = 512 if vectors <= 512 * max_vectors else MAX_THREADS
    threads_per_row = min(_threads_per_row(x, layout), largest_block)
    return _covering(x, layout, threads_per_row, _block_size(x, threads_per_row), max_vectors)


def _in_shared_memory(x: View, layout: Layout, max_vectors: int) -> Tiling | None:
    """For long rows that are better kept in a cluster's shared memory than in its registers.

    Small blocks are preferred: more clusters then share an SM, and some load while others store.
    Small blocks have 256 threads, and large ones 512. Any other row gets None.

    | rows | a row's size | cluster |
    | --- | --- | --- |
    | up to 8 | beyond the registers of 16 large blocks | 16 large blocks |
    | more | over 1.5 MiB | 16 large blocks |
    | more | over 512 KiB | 16 small blocks |
    | 128 or more | beyond the registers of 16 small blocks, up to 384 KiB | 8 small blocks |
    """
    rows, vectors = x.shape[0], _vectors(x, layout)
    if _largest_cluster() < 16:  # Other cards may have too little shared memory.
        return None
    # This many vectors fill a tile of 16 small blocks, or their registers.
    tile, in_registers = 16 * 256 * SHARED_TILE_VECTORS, 16 * 256 * max_vectors
    is_long = vectors > 2 * (tile if rows > ONE_WAVE_ROWS else in_registers)
    if is_long and (rows <= ONE_WAVE_ROWS or vectors > 6 * tile):
        cluster, threads, tiles = 16, 512, 3
    elif is_long:
        cluster, threads, tiles = 16, 256, 3 if vectors <= 4 * tile else 4
    elif rows >= 2 * FEW_ROWS and in_registers < vectors <= 3 * tile // 2:
        cluster, threads, tiles = 8, 256, 3
    else:
        return None
    config = Tiling(x.dtype.name, layout, cluster * threads, SHARED_TILE_VECTORS, threads)
    return config._replace(shared_tiles=tiles)


def _threads_per_row(x: View, layout: Layout) -> int:
    """For a row that one block holds. Many threads wait least, and few do the least work."""
    vectors = _vectors(x, layout)
    if x.size * x.dtype.itemsize < LARGE_BYTES:
        per_thread, least = 2, WARP
    else:
        per_thread, least = 3, 8 if layout == "ragged" else 4
    return max(power_of_two(ceil_div(vectors, per_thread)), min(power_of_two(vectors), least))


def _is_short(x: View) -> bool:
    return x.shape[1] < SHORT_VECTORS * typed.vector_width(x.dtype.name)


def _packs(x: View, out: View, max_cols: int) -> bool:
    rows, cols = x.shape
    is_part_of_vector = 0 < cols < typed.vector_width(x.dtype.name)
    pays_off = is_part_of_vector and cols <= max_cols and rows >= PACKED_ROWS
    return pays_off and tiling.are_flat(x, out)


def _packed(x: View) -> Tiling:
    return tiling.fitted_to(Tiling(x.dtype.name, "packed", 1, x.shape[1], threads=128), x)


def _stages(layout: Layout, least_elements: int, x: View, *others: View) -> bool:
    pays_off = x.size >= least_elements and x.shape[1] <= STAGED_COLS[x.dtype.itemsize]
    return layout != "aligned" and pays_off and tiling.can_stage(x, *others)


def _staged(x: View) -> Tiling:
    threads_per_row = power_of_two(ceil_div(x.shape[1], 16))
    return tiling.fitted_to(_covering(x, "staged", threads_per_row, 256, max_vectors=16), x)


def _by_elements(x: View, layout: Layout) -> bool:
    is_small = x.size <= SMALL_ELEMENTS and x.shape[1] <= SMALL_COLS
    return layout != "aligned" and (is_small or _is_short(x))


def _elementwise(x: View, per_thread: int) -> Tiling:
    cols = x.shape[1]
    threads_per_row = power_of_two(ceil_div(cols, per_thread if cols <= per_thread * WARP else 8))
    threads = _block_size(x, threads_per_row)
    return tiling.fitted_to(_covering(x, "scalar", threads_per_row, threads, max_vectors=8), x)


def _vectors(x: View, layout: Layout) -> int:
    """The most whole vectors that a row has, and at least one."""
    return max(x.shape[1] // tiling.width_of(x.dtype.name, layout), 1)


def _covering(
    x: View, layout: Layout, threads_per_row: int, threads: int, max_vectors: int
) -> Tiling:
    """Gives each thread enough vectors for one tile to cover the row, if `max_vectors` allows."""
    wanted = min(ceil_div(_vectors(x, layout), threads_per_row), max_vectors)
    count = next(count for count in VECTOR_COUNTS if count >= wanted)
    return Tiling(x.dtype.name, layout, threads_per_row, count, threads)


def _block_size(x: View, threads_per_row: int) -> int:
    """Rows that take at most a warp each share a block."""
    rows = x.shape[0]
    if threads_per_row > WARP:
        return threads_per_row
    if threads_per_row == WARP and rows < driver.processors():
        return 64
    return 128 if rows * threads_per_row <= 128 * MANY_BLOCKS else 256


def _largest_cluster() -> int:
    """Only a whole H100 or H200 is known to run more than the portable size."""
    if driver.arch() < 90:
        return 1
    return 16 if driver.arch() == 90 and driver.processors() >= 132 else PORTABLE_CLUSTER
