"""Works out how many of a kernel's blocks fit on an SM, and what limits them."""

from typing import NamedTuple

from perfkit import driver

WARP = 32
# An SM has four schedulers, each with a quarter of the registers, given out in these units.
SCHEDULERS = 4
REGISTER_UNIT = 256
SHARED_UNIT = 128


class Multiprocessor(NamedTuple):
    """What one SM has room for. The driver keeps `reserved_bytes` of shared memory for a block."""

    threads: int
    blocks: int
    registers: int
    shared_bytes: int
    reserved_bytes: int

    @classmethod
    def of_current_card(cls) -> "Multiprocessor":
        names = ("THREADS", "BLOCKS", "REGISTERS", "SHARED_MEMORY")
        limits = [driver.attribute(f"MAX_{name}_PER_MULTIPROCESSOR") for name in names]
        return cls(*limits, driver.attribute("RESERVED_SHARED_MEMORY_PER_BLOCK"))  # type: ignore[call-arg]


class Occupancy(NamedTuple):
    """The resident blocks of an SM, the share of its warps that they fill, and what limits them."""

    blocks: int
    share: float
    limit: str


def occupancy(sm: Multiprocessor, threads: int, registers: int, shared_bytes: int) -> Occupancy:
    warps = _round_up(threads, WARP) // WARP
    warp_registers = _round_up(max(registers, 1) * WARP, REGISTER_UNIT)
    block_bytes = _round_up(shared_bytes + sm.reserved_bytes, SHARED_UNIT)
    fitting = {
        "warps": sm.threads // WARP // warps,
        "block size": sm.blocks,
        "registers": sm.registers // SCHEDULERS // warp_registers * SCHEDULERS // warps,
        "shared memory": sm.shared_bytes // max(block_bytes, 1),
    }
    limit = min(fitting, key=fitting.__getitem__)
    blocks = max(fitting[limit], 1)
    return Occupancy(blocks, blocks * warps * WARP / sm.threads, limit)


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
