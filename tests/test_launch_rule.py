"""Whatever the shape and the card, the rule gives a configuration that the kernels can run."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import tune_rows
from hypothesis import given, settings
from hypothesis import strategies as st

import perfkit as pk
from perfkit import driver
from perfkit.driver.views import View, placeholder
from perfkit.kernels import rms_norm, row_sum, silu_gate, softmax
from perfkit.kernels.parts import launch_rule, tiling, typed

SIDES = st.floats(0, 23).map(lambda power: round(2**power))
CARDS = st.sampled_from([(75, 40), (80, 108), (90, 132), (90, 16), (120, 170)])


def matrix(rows, cols, dtype, address, gap):
    size = typed.size_of(dtype)
    return View(address, (rows, cols), ((cols + gap) * size, size), np.dtype(dtype))


@settings(max_examples=600)
@given(SIDES, SIDES, st.sampled_from(typed.TYPES), CARDS, st.sampled_from([0, 0, 1, 8]), st.data())
def test_every_shape_gets_a_valid_configuration(rows, cols, dtype, card, gap, data):
    arch, sms = card
    x = matrix(rows, cols, dtype, 1 << 56, gap)
    out = data.draw(st.sampled_from([x, matrix(rows, cols, dtype, 1 << 57, 0)]))
    weights = data.draw(st.sampled_from([[], [placeholder(cols, dtype=dtype)]]))
    with mock.patch.multiple(driver, arch=lambda: arch, processors=lambda: sms):
        configs = (
            launch_rule.for_reduction(x, placeholder(rows, dtype=dtype)),
            launch_rule.for_rewriting(x, out, *weights, pdl=False),
        )
        for config in configs:
            at_once = config.rows_at_once(rows, cols)
            assert 32 <= config.threads <= 1024 and config.values_per_thread <= 65 and at_once
            assert config.rows_per_block == 1 or (config.threads_per_row <= 32 and config.one_tile)
            assert config.blocks_per_row == 1 or config.threads > 32
            assert config.cluster <= {75: 1, 80: 1}.get(arch, 16 if sms == 132 else 8)
            assert out is not x or (config.spread == 1 and config.launch == "only")
            assert config.spread in (1, config.vectors_per_thread)
            if config.shared_tiles:
                assert (arch, sms) == (90, 132) and config.layout in ("aligned", "ragged")
                assert config.spread == 1 and not config.one_tile
            if config.layout == "staged":
                assert x.dense and at_once * cols * x.dtype.itemsize <= tiling.STAGE_BYTES
            if config.layout == "packed":
                assert x.dense and config.vectors_per_thread == cols
            if config.launch != "only":
                # Every block's mailbox has a slot for each block, and lies within the row.
                assert config.blocks_per_row <= config.threads
                assert config.threads_per_row < cols // config.width


@pytest.mark.parametrize("cols", [152_064, 300_001, 500_000, 655_360])
def test_long_rows_of_up_to_1_25_mib_are_read_once(cols):
    x, out = (matrix(128, cols, "bfloat16", address, 0) for address in (1 << 56, 1 << 57))
    with driver.planning_for(90, 132):
        config = launch_rule.for_rewriting(x, out, pdl=False)
    # The last tile stays in registers.
    assert (config.shared_tiles + 1) * config.tile_width >= cols


def test_a_thousand_widths_share_few_kernels():
    widths = np.unique(np.geomspace(8, 2**20, 1500).astype(int))
    plan = pk.builtin("rms_norm")[1]["tuned"].kernels
    kernels = {plan(rows=256, cols=int(cols), dtype="bfloat16")[-1] for cols in widths}
    assert len(widths) > 1000 and len(kernels) < 80


def test_leading_dimensions_are_merged_into_rows():
    x = placeholder(2, 1, 3, 128, dtype="bfloat16")
    sliced = replace(x, shape=(2, 1, 3, 64))
    (launch,) = softmax.tuned.launches(x=sliced, out=placeholder(2, 1, 3, 64, dtype="bfloat16"))
    assert launch.arguments[2:6] == (6, 64, 128, 64)
    (launch,) = row_sum.tuned.launches(x=placeholder(100), out=placeholder())
    assert launch.arguments[2:4] == (1, 100)


def test_narrow_halves_of_rows_share_a_gate_s_blocks():
    half = replace(placeholder(4096, 128, dtype="bfloat16"), shape=(4096, 64))
    (launch,) = silu_gate.tuned.launches(gate=half, up=half, out=half)
    assert launch.grid == (4096 * 64 // (256 * 8), 1)


@pytest.mark.parametrize(
    ("launcher", "arrays", "message"),
    [
        (softmax.tuned, [replace(placeholder(2, 3, 8), shape=(2, 2, 8))] * 2, "equally far apart"),
        (softmax.tuned, [placeholder()] * 2, "at least one dimension"),
        (
            softmax.tuned,
            [placeholder(8), placeholder(8, dtype="f2")],
            "out must be float32, as x is",
        ),
        (
            row_sum.tuned,
            [placeholder(2, 3, 8), placeholder(6)],
            r"out must have the shape \(2, 3\)",
        ),
        (rms_norm.tuned, [placeholder(8, dtype="f8")] * 3, "bfloat16 or float16, not float64"),
    ],
)
def test_what_the_row_kernels_cannot_take_is_named(launcher, arrays, message):
    with pytest.raises(pk.UsageError, match=message):
        launcher(*arrays)


def test_an_unknown_type_in_a_shape_is_named():
    problem = pk.builtin("softmax")[0]
    with pytest.raises(pk.UsageError, match="Did you mean 'bfloat16'"):
        problem.inputs(np.random.default_rng(0), 1, 8, "bflot16")


def test_the_tuning_tool_starts_from_the_rule(no_gpu):
    run = tune_rows.main(["softmax", "bfloat16", "64x4097"])
    assert run.frame["variant"][0] == "tiled(layout=rule, per_thread=1, threads=128)"
