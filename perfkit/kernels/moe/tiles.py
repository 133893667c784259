"""Cuts each expert's routes into tiles, so that a weight is dequantized once for a whole tile.

The host does not know how many routes each expert has. So either the grid has a slot for every tile
that could exist, and the blocks of an unused slot exit at once, or each persistent block first
numbers the tiles that do exist.
"""

from perfkit.kernels.moe.counting import sum_of_lower_lanes
from perfkit.lang import Pointer, SharedArray, ceil_div, cuda, device_function, i32, i64, ptx, u32


def fragments_for(routes: int, experts: int) -> int:
    """This many mma fragments of 8 routes hold 1.5 times an expert's mean share."""
    return ceil_div(3 * routes, 2 * 8 * experts)


def expected_experts(routes: int, experts: int) -> float:
    """The number of experts that get a route, if the routing is random."""
    return experts * (1 - (1 - 1 / experts) ** routes)


def slots(routes: int, experts: int, tile: int) -> int:
    """An upper bound on the number of tiles, of `tile` routes each."""
    return min(routes, experts) + (routes - 1) // tile


@device_function
def find_tile(
    order: tuple[Pointer, Pointer, int, int], row_blocks: int, tile: int
) -> tuple[int, int, int, int]:
    """Returns this block's share of the weight rows, and its tile's expert, first place and size.

    Each slot has `row_blocks` blocks. An unused slot gets a size of 0 or less.

    The leading slots hold each expert's first tile. They are indexed by expert, or by place if
    there are fewer routes than experts. Each later slot stands for a multiple of `tile`, and holds
    the tile, other than an expert's first, that starts there or before the next multiple.
    """
    sorted_ids, offsets, routes, experts = order
    slot = i64(u32(ptx.block()) // u32(row_blocks))
    leading = min(routes, experts)
    row_block = ptx.block() - slot * row_blocks
    place = slot if slot < leading else (slot - leading + 1) * tile
    by_expert = slot < leading and experts <= routes
    expert = slot if by_expert else i64(sorted_ids[place])
    # A dropped route has the expert -1, which gives an empty range.
    start, end = i64(offsets[max(expert, 0)]), i64(offsets[expert + 1])
    if slot < leading:
        first = start
        exists = by_expert or place == start
    else:
        first = start + i64(u32(place - start + tile - 1) // u32(tile)) * tile
        exists = place > start
    return row_block, expert, first, min(end - first, tile) if exists else 0


@device_function
def number_tiles(
    first_places: SharedArray,
    first_tiles: SharedArray,
    offsets: Pointer,
    experts: int,
    tile: int,
    threads: int,
) -> None:
    """The block finds each expert's first place and first tile. Entry `experts` has the totals."""
    for expert in range(ptx.thread(), experts + 1, threads):
        first_places[expert] = offsets[expert]
    cuda.syncthreads()
    lane = ptx.thread()
    if lane < 32:  # Each lane counts the tiles of adjacent experts, and the warp scans the counts.
        per_lane = (experts + 32) >> 5
        start = lane * per_lane
        end = min(start + per_lane, experts + 1)
        own = i32(0)
        for expert in range(start, end):
            first_tiles[expert] = own
            routes = first_places[min(expert + 1, experts)] - first_places[expert]
            own = i32(own + u32(routes + tile - 1) // u32(tile))
        before = sum_of_lower_lanes(own)
        for expert in range(start, end):
            first_tiles[expert] += before
    cuda.syncthreads()


@device_function
def find_numbered_tile(
    tables: tuple[SharedArray, SharedArray, int], item: int, row_blocks: int, tile: int
) -> tuple[int, int, int, int]:
    """Like `find_tile`, for a work item. It searches the tables that `number_tiles` has filled."""
    first_places, first_tiles, experts = tables
    number = i32(u32(item) // u32(row_blocks))
    expert, beyond = i32(0), i32(experts)
    while beyond - expert > 1:
        middle = i32((expert + beyond) >> 1)
        is_early = first_tiles[middle] <= number
        expert, beyond = (middle, beyond) if is_early else (expert, middle)
    first = first_places[expert] + (number - first_tiles[expert]) * tile
    size = min(first_places[expert + 1] - first, tile)
    return item - number * row_blocks, i64(expert), i64(first), i64(size)
