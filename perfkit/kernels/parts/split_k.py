"""How the tuned GEMVs share out a matrix: a team of warps owns a strip of 16 rows.

The warps take the strip's tiles in turn, and then add up their sums. A team is one block, or a
cluster of blocks where whole strips would give some multiprocessors far more work than others.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from perfkit import driver
from perfkit.lang import (
    Kernel,
    ceil_div,
    cuda,
    device_function,
    f32,
    i32,
    i64,
    ptx,
    reductions,
    u8,
    u32,
)

ROWS = 16
# Clusters do not pack as tightly as lone blocks, so they can count on only this share of a card.
PACKING = 0.92


class Team(NamedTuple):
    """`cluster` blocks of `warps`. `resident` blocks must fit a multiprocessor at once."""

    warps: int
    resident: int
    cluster: int = 1

    def __str__(self) -> str:
        return f"{self.cluster} x {self.warps} warps, {self.resident} resident"

    @property
    def size(self) -> int:
        return self.cluster * self.warps

    def grid(self, rows: int) -> int:
        return ceil_div(rows, ROWS) * self.cluster


def cluster_for(rows: int, tiles: int, columns: int, pdl: bool) -> int:
    """The smallest size that leaves the busiest multiprocessor the least, if strips are few.

    Several columns make instructions the limit, and then a finer balance is worth a third block.
    Under PDL even a short strip is worth two: lone blocks pile up on the multiprocessors that fall
    free first.
    """
    strips, processors = ceil_div(rows, ROWS), driver.processors()
    few = strips <= (4 if pdl and columns == 1 else 2.5) * processors
    if driver.arch() < 90 or not few or tiles < (4 if pdl else 12):
        return 1

    def busiest(size: int) -> float:
        return math.ceil(strips * size / processors / (1 if size < 3 else PACKING)) / size

    return 2 if pdl else min(range(1, 3 if columns == 1 else 4), key=busiest)


def team_for(rows: int, tiles: int, cluster: int, room: int, room_once: int) -> Team:
    """A warp for each tile if the registers allow. Else all blocks run at once if they can, since a
    few too many would take a whole further turn.

    A multiprocessor has `room` for so many warps that loop, and `room_once` for those that do not.
    """
    each, share = (
        ceil_div(tiles, cluster),
        ceil_div(ceil_div(rows, ROWS) * cluster, driver.processors()),
    )
    if tiles % cluster == 0 and each * (share if cluster > 1 else min(share, 2)) <= room_once:
        return Team(each, min(room_once // each, 8), cluster)
    warps = ceil_div(each, ceil_div(each, room // (share if 4 * share <= room else 4)))
    return Team(warps, min(room // warps, 8), cluster)


class Access(NamedTuple):
    """Device functions for one team. All of its threads must call each, in this order.

    place(): the strip, and this warp's first tile. There may be no such tile.
    prepare(): opens the way between a cluster's blocks.
    finish(totals, out, rows, pitch): lane 4g + t has rows g and g + 8 of each column in `totals`.
    """

    place: Any
    prepare: Any
    finish: Any


@functools.cache
def access(team: Team, columns: int) -> Access:
    """The cluster's last block receives the others' sums, behind a barrier of 8 bytes."""
    warps, _, cluster = team
    outputs, last, quad_sum = ROWS * columns, cluster - 1, reductions.warp_reduce("sum", 4)
    slot_count, turns = outputs * warps, ceil_div(outputs, 32 * warps)

    @device_function
    def where() -> tuple[int, int]:
        strip = i64(u32(ptx.block()) // u32(cluster))
        return strip, ptx.block() - strip * cluster

    @device_function
    def mailbox() -> int:
        return ptx.cvta_shared(cuda.shared.array(0, u8, alignment=16), 0) if last else i32(0)

    @device_function
    def place() -> tuple[int, int]:
        strip, rank = where()
        return strip, (ptx.thread() >> 5) * cluster + rank

    @device_function
    def prepare() -> None:
        if last:
            if ptx.thread() == 0 and where()[1] == last:
                ptx.mbarrier_init(mailbox(), 1)
                ptx.mbarrier_arrive_expect_tx(mailbox(), 4 * outputs * last)
            ptx.barrier_cluster_arrive()

    @device_function
    def finish(totals: Any, out: Any, rows: int, pitch: int) -> None:
        slots, (strip, rank), mail = cuda.shared.array(slot_count, f32), where(), mailbox()
        lane, warp = ptx.thread() & 31, ptx.thread() >> 5
        for i in range(2 * columns):
            at = warp * outputs + 8 * i + (lane >> 2)
            ptx.st_shared_f32_if(slots, at, quad_sum(totals[i]), lane & 3 == 0)
        if last:
            ptx.barrier_cluster_wait()
        cuda.syncthreads()  # Every warp's sums are in place before any is read.
        for turn in range(turns):
            at = ptx.thread() + 32 * warps * turn
            if at < outputs:
                total, row, own = slots[at], ROWS * strip + (at & 15), mail + 8 + 4 * at
                for other in range(1, warps):
                    total += slots[other * outputs + at]
                if rank < last:
                    ptx.st_async_f32(last, own + 4 * outputs * rank, total, mail)
                elif last:
                    ptx.mbarrier_wait_cluster(mail, 0)
                    for other in range(last):
                        total += ptx.ld_shared_f32(own + 4 * outputs * other)
                if rank == last and row < rows:
                    out[(at >> 4) * pitch + row] = total

    return Access(place, prepare, finish)


def kernel(fn: Callable[..., None], team: Team, columns: int, pdl: bool) -> Kernel:
    mail = 8 + 4 * ROWS * columns * (team.cluster - 1) if team.cluster > 1 else 0
    launch: dict[str, Any] = {
        "min_blocks_per_sm": team.resident,
        "cluster": team.cluster,
        "pdl": pdl,
    }
    return Kernel(fn, 32 * team.warps, min_arch=80, shared_bytes=mail, **launch)
