"""Cuts each expert's routes into tiles, so that a weight is dequantized once for a whole tile.

The host does not know how many routes each expert has. So the grid has a slot for every tile that
could exist, and the blocks of an unused slot exit at once.
"""

from perfkit.lang import Pointer, device_function, i64, ptx, u32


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
