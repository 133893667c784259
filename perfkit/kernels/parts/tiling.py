"""How threads share the rows of a matrix: the tile configuration of the row operations."""

from typing import Literal, NamedTuple

from perfkit import driver
from perfkit.driver.views import View
from perfkit.kernels.parts import operands, typed
from perfkit.lang import ceil_div
from perfkit.lang.vectors import WAVE_FLOATS

# full: rows are exactly one tile long, lie back to back and fill whole blocks, so that no access
#     needs a bounds check.
# aligned: every row starts at a multiple of 16 bytes, and is a whole number of vectors.
# ragged: the aligned middle of a row is moved in vectors, and its head and tail by elements.
# scalar: every access moves one element.
# staged: a block copies many short rows to shared memory in vectors, and works on them there.
# packed: a thread moves several very short rows in vectors, and works on them in its registers.
Layout = Literal["full", "aligned", "ragged", "scalar", "staged", "packed"]

MAX_THREADS = 1024
# A block stages at most this many bytes.
STAGE_BYTES = 16 << 10
WAVE_BYTES = 4 * WAVE_FLOATS


class Tiling(NamedTuple):
    """A tile configuration. A tile is the part of a row that the row's threads take at a time.

    Thread t takes the tile's vectors t, t + threads_per_row and so on, so accesses are coalesced.

    threads: the block size. If it is under `threads_per_row`, several blocks share a row.
    one_tile: one tile covers a row, which therefore stays in registers.
    many: there are more rows than the card can work on in one wave.
    streaming: loads are no-allocate ones, because the row will not be read again.
    spread: this many blocks or clusters each read the whole row. It is 1, or `vectors_per_thread`,
        and then block j of the grid's y axis writes only each thread's vector j.
    launch: "second" means that blocks share a row without a cluster, after a "first" launch.
    shared_tiles: this many of a row's first tiles are copied to shared memory, and read from there.
    """

    dtype: str
    layout: Layout
    threads_per_row: int
    vectors_per_thread: int
    threads: int
    one_tile: bool = False
    many: bool = False
    streaming: bool = False
    spread: int = 1
    launch: Literal["only", "first", "second"] = "only"
    shared_tiles: int = 0

    def __str__(self) -> str:
        parts = [
            f"{self.dtype} {self.layout}",
            f"{self.threads_per_row} threads of {self.vectors_per_thread} x {self.width}",
            f"blocks of {self.threads}",
        ]
        flags = "one_tile", "many", "streaming"
        parts += [name for name in flags if getattr(self, name)]
        if self.spread > 1:
            parts.append(f"spread {self.spread}")
        if self.shared_tiles:
            parts.append(f"{self.shared_tiles} tiles in shared memory")
        if self.launch != "only":
            parts.append(f"{self.launch} launch")
        return ", ".join(parts)

    @property
    def width(self) -> int:
        """The elements in a vector."""
        return width_of(self.dtype, self.layout)

    @property
    def tile_width(self) -> int:
        """The columns in a tile."""
        return self.threads_per_row * self.vectors_per_thread * self.width

    @property
    def edges_per_thread(self) -> int:
        """A ragged row's head and tail are each shorter than a vector. Its threads share them."""
        return (
            ceil_div(2 * (self.width - 1), self.threads_per_row) if self.layout == "ragged" else 0
        )

    @property
    def values_per_thread(self) -> int:
        return self.vectors_per_thread * self.width + self.edges_per_thread

    @property
    def blocks_per_row(self) -> int:
        return max(self.threads_per_row // self.threads, 1)

    @property
    def shared_tile_bytes(self) -> int:
        """A block's part of the `shared_tiles`, which lies at the start of its shared memory."""
        return self.shared_tiles * self.vectors_per_thread * self.threads * typed.VECTOR_BYTES

    @property
    def cluster(self) -> int:
        return self.blocks_per_row if self.launch == "only" else 1

    @property
    def rows_per_block(self) -> int:
        """The rows that a block's threads work on side by side."""
        return max(self.threads // self.threads_per_row, 1)

    def rows_at_once(self, rows: int, cols: int) -> int:
        """All of a block's rows. It stages as many as fit, but leaves four blocks for each SM."""
        if self.layout == "packed":
            return self.threads * typed.vector_width(self.dtype)
        if self.layout != "staged":
            return self.rows_per_block
        fitting = STAGE_BYTES // (cols * typed.size_of(self.dtype))
        turns = min(fitting, rows // (4 * driver.processors())) // self.rows_per_block
        return max(turns, 1) * self.rows_per_block

    def grid(self, rows: int, cols: int) -> tuple[int, int]:
        return ceil_div(rows, self.rows_at_once(rows, cols)) * self.blocks_per_row, self.spread


def width_of(dtype: str, layout: Layout) -> int:
    return 1 if layout in ("scalar", "staged", "packed") else typed.vector_width(dtype)


def power_of_two(least: int) -> int:
    """The smallest power of two that is at least `least`."""
    return 1 << max(least - 1, 0).bit_length()


def widest_layout(*views: View) -> Layout:
    """The layout with the widest accesses that these matrices, and any weights, allow."""
    if operands.width(*views) > 1:
        return "aligned"
    matrices = [view for view in views if len(view.shape) == 2]
    alignments = {
        (each.address % 16, operands.pitch(each) * each.dtype.itemsize % 16) for each in matrices
    }
    return "ragged" if len(alignments) == 1 else "scalar"


def are_flat(*views: View) -> bool:
    """Whether these can be moved in vectors that take no notice of their rows."""
    return all(each.dense and each.address % 16 == 0 for each in views)


def can_stage(*views: View) -> bool:
    return driver.arch() >= 80 and are_flat(*(view for view in views if len(view.shape) == 2))


def fitted_to(config: Tiling, *views: View) -> Tiling:
    """Sets what follows from the matrices, of which the first is the input."""
    x = views[0]
    rows, cols = x.shape
    # A ragged row's whole vectors hold at most this many of its columns.
    in_vectors = cols // config.width * config.width
    whole_tiles = cols == config.tile_width and rows % config.rows_per_block == 0
    is_full = config.layout == "aligned" and whole_tiles and all(view.dense for view in views)
    many = x.size * x.dtype.itemsize > WAVE_BYTES and config.layout not in ("staged", "packed")
    return config._replace(
        layout="full" if is_full else config.layout,
        one_tile=in_vectors <= config.tile_width,
        many=many,
    )


def plain(x: View, layout: Layout) -> Tiling:
    """The plain variants' configuration: a block of 256 threads loops over each row."""
    return Tiling(x.dtype.name, layout, threads_per_row=256, vectors_per_thread=1, threads=256)
