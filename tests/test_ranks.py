"""The all-reduce problem and its notes, as far as they need no GPU."""

import numpy as np
import pytest
from toys import made_up, on_cpu

import perfkit as pk
from perfkit.harness.sweep import Sweep
from perfkit.kernels import all_reduce
from perfkit.kernels.all_reduce import protocols
from perfkit.project.replay import replay
from perfkit.spec.options import Options


def right(x0, x1, errors0, errors1):
    x0 += x1
    x1[:] = x0


def one_rank(x0, x1, errors0, errors1):
    x0 += x1


def last_bit(x0, x1, errors0, errors1):
    right(x0, x1, errors0, errors1)
    x1[5] = np.nextafter(x1[5], np.float32(1))


def gave_up(x0, x1, errors0, errors1):
    right(x0, x1, errors0, errors1)
    errors1[0] = 1


def test_the_gate_wants_every_bit_on_both_ranks_and_no_error():
    reasons = on_cpu([right, one_rank, last_bit, gave_up], all_reduce.problem).frame["reason"]
    assert reasons[0] == "" and "1,000 of rank 1's" in reasons[1]
    assert "1 of rank 1's sums differ, first at 5" in reasons[2] and "errors1" in reasons[3]


def test_values_survive_two_graphs_of_all_reduces():
    x0, x1, *errors = all_reduce.inputs(np.random.default_rng(0), 65536).values()
    for _ in range(128):
        right(x0, x1, *errors)
    assert np.isfinite(x0).all()


@pytest.mark.parametrize("cards", [1, 2])
def test_everything_says_when_ranks_share_a_card(cards):
    more = {"ranks": 2, "cards": cards}
    run = pk.Run(
        r | more if r["record"] == "sweep" else r for r in made_up({1: {"a": 9, "b": 3}}).records
    )
    texts = [
        getattr(run.section, part)().text
        for part in (
            "verdict",
            "table",
            "variants",
            "correctness",
            "modes",
            "losses",
            "registers",
            "environment",
        )
    ]
    texts += [
        getattr(run.plot, plot)().get_suptitle()
        for plot in ("speedup", "throughput", "roofline", "noise", "modes")
    ]
    assert {"emulat" in text for text in [*texts, str(run.versus("b", "a"))]} == {cards == 1}
    problem = pk.Problem("p", lambda rng, n: {}, lambda: 0, ranks=2)
    for devices in ([0, 0], [0, 1]):
        sweep = Sweep.checked(problem, {"a": right}, [{"n": 1}], Options.checked(devices=devices))
        lacks = any("lacks" in finding.text for finding in replay(run, sweep)[1])
        assert lacks == (len(set(devices)) != cards)


def test_both_ranks_blocks_fit_the_smallest_card_together():
    assert 2 * protocols.THREADS <= 1024 and protocols.grid(10**9, 6) == 6


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: all_reduce.Link(0, [3, 4]), "n must be"),
        (lambda: all_reduce.Link(8, [3, 3]), "two different streams"),
        (lambda: all_reduce.Link(8, [0, 3]), "default"),
        (lambda: all_reduce.Link(8, [3, 4], "oneshot"), "Did you mean 'one_shot'"),
        (lambda: all_reduce.Link(8, [3, 4], patience_s=float("inf")), "patience_s"),
        (lambda: pk.compare(*pk.builtin("all_reduce"), [{"n": 8}], devices="ab"), "cards' numbers"),
        (
            lambda: pk.compare(*pk.builtin("all_reduce"), [{"n": 8, "compute_us": 1e9}]),
            "compute_us",
        ),
        (lambda: pk.Problem("p", len, len, homes={"x": 1}), "homes"),
    ],
)
def test_bad_input(call, words):
    with pytest.raises(pk.UsageError, match=words):
        call()
