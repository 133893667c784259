"""Routes go in tiles that each belong to one expert, so that a weight is decoded once a tile."""

from typing import Any

from perfkit.lang import device_function, i64, ptx, u32


def slots(routes: int, experts: int, tile: int) -> int:
    return min(routes, experts) + (routes - 1) // tile


@device_function
def find_tile(order: Any, pieces: int, tile: int) -> tuple[int, int, int, int]:
    """This block's piece of the rows, its expert, and the first and the count of its routes.

    The host does not know the counts, so there is a slot for every tile that could exist. First
    come the experts' first tiles: by expert, or by place where there are fewer of those. Any other
    tile belongs to the slot of the last multiple of `tile` that it starts at or after.
    """
    sorted_ids, offsets, routes, experts = order
    slot, heads = i64(u32(ptx.block()) // u32(pieces)), min(routes, experts)
    piece, place = ptx.block() - slot * pieces, slot if slot < heads else (slot - heads + 1) * tile
    by_expert = slot < heads and experts <= routes
    expert = slot if by_expert else i64(sorted_ids[place])
    start, end = i64(offsets[max(expert, 0)]), i64(offsets[expert + 1])
    if slot < heads:
        first, exists = start, by_expert or place == start
    else:
        first, exists = (
            start + i64(u32(place - start + tile - 1) // u32(tile)) * tile,
            place > start,
        )
    return piece, expert, first, min(end - first, tile) if exists else 0
