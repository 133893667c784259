"""Figures can be read at any size of run, and each of their marks can be identified."""

import itertools
import re
import xml.etree.ElementTree as ET

import numpy as np
import pandas as pd
import pytest
from toys import ROOT, made_up, on_cpu

import perfkit as pk
from perfkit.report import heat_maps, stacked_bars

SVG = "{http://www.w3.org/2000/svg}"
PLOTS = ["speedup", "throughput", "roofline", "modes", "noise", "sweep"]
MANY_VARIANTS = {1: {f"kernel(threads={at}, unroll=2)": 10 + at for at in range(200)}}
MANY_SHAPES = {n: {"base": 20, "new": 40 if n == 77 else 10} for n in range(1, 151)}


def drawn(run, plot, **options):
    return getattr(run.plot, plot)(*["n"] * (plot == "sweep"), **options)


def svg_of(figure):
    return ET.fromstring(re.search("<svg.*</svg>", figure._repr_html_(), re.S)[0])


def tooltips(figure):
    return [title.text.split("\n")[0] for title in svg_of(figure).iter(f"{SVG}title")]


@pytest.fixture(scope="module", params=[MANY_VARIANTS, MANY_SHAPES], ids=["variants", "shapes"])
def crowded(request):
    return made_up(request.param)


@pytest.mark.parametrize("plot", PLOTS[:4] + PLOTS[5:])
def test_a_mark_names_its_variant_shape_time_and_share(plot):
    found = tooltips(drawn(made_up({1: {"base": 20, "<a&b>": 10}, 2: {"base": 8}}), plot))
    assert "<a&b> at p n=1: 10.0 µs cold, 40% of the DRAM roof, 2.00× as fast as base" in found


def test_a_tooltip_lies_on_its_mark_and_names_those_that_it_covers():
    root = svg_of(made_up({1: {"base": 20, "twin": 20, "new": 5}}).plot.roofline())
    marks = np.array([[float(use.get(k)) for k in "xy"] for use in root.iter(f"{SVG}use")])
    circles = list(root.iter(f"{SVG}circle"))
    for circle in circles:
        assert np.hypot(*(marks - [float(circle.get(k)) for k in ("cx", "cy")]).T).min() < 0.2
    assert [len(circle[0].text.split("\n")) for circle in circles] == [2, 2, 1]


@pytest.mark.parametrize("plot", PLOTS)
def test_a_crowded_figure_can_be_read_and_says_what_it_left_out(crowded, plot):
    figure = drawn(crowded, plot)
    figure.draw_without_rendering()
    assert figure.get_figheight() < 20
    for panel in figure.axes:
        box = panel.get_window_extent()
        assert box.height > 90 and box.width > 150
        assert not any(box.overlaps(each.get_window_extent()) for each in figure.legends)
        labels = [text.get_window_extent() for text in panel.get_yticklabels() if text.get_text()]
        assert not any(a.overlaps(b) for a, b in itertools.pairwise(labels))
    for legend in figure.legends:
        looks = [(h.get_color(), h.get_marker(), h.get_linestyle()) for h in legend.legend_handles]
        assert len(set(looks)) == len(looks)
    shows_all = plot in ("noise", "sweep") and len(crowded.variants()) == 2
    assert bool(re.search(r"Shows \d+ of (199|200|150) ", figure.description)) != shows_all


def test_a_thinned_figure_keeps_the_worst_shape_and_the_fastest_variant():
    assert any("at p n=77:" in text for text in tooltips(made_up(MANY_SHAPES).plot.speedup()))
    found = " ".join(tooltips(made_up(MANY_VARIANTS).plot.speedup()))
    assert "threads=1," in found and "threads=199," in found and "threads=100," not in found


def test_the_baselines_of_two_problems_look_different():
    run = pk.load(ROOT / "data/h200/nn_kernels.jsonl")
    (legend,) = run.plot.throughput(problem=["rms_norm", "softmax"]).legends
    looks = [(each.get_color(), each.get_marker()) for each in legend.legend_handles]
    assert len(set(looks)) == len(looks) > 8


@pytest.mark.parametrize("plot", PLOTS)
def test_every_plot_takes_a_problem(plot):
    run = made_up({1: {"base": 20, "new": 10}})
    other = made_up({1: {"base": 20, "new": 10}}, problem="q")
    both = pk.Run([*run.records[:-1], *other.records[6:]])
    found = tooltips(drawn(both, plot, problem="q"))
    assert found and all(" at q " in text for text in found)
    with pytest.raises(pk.UsageError, match="Unknown problem 'r'"):
        drawn(both, plot, problem="r")


def test_a_sweep_draws_a_line_for_each_variant_along_the_key():
    run = made_up({n: {"base": 4 * n, "new": n} for n in (100, 10, 1000)})
    (panel,) = run.plot.sweep("n").axes
    assert panel.get_xscale() == panel.get_yscale() == "log"
    assert panel.lines[1].get_xydata().ravel() == pytest.approx([10, 10, 100, 100, 1e3, 1e3], 0.01)
    with pytest.raises(pk.UsageError, match="Known: n, bytes"):
        run.plot.sweep("rows")


def test_a_sweep_along_a_grid_parameter_joins_the_variants():
    def scaled(x, threads, unroll):
        return x + x

    run = on_cpu(pk.grid(scaled, threads=[32, 64, 128], unroll=[1, 2]), shapes=[{"n": 8}, {"n": 9}])
    figure = run.plot.sweep("threads", "gb_s")
    assert [panel.get_title("left") for panel in figure.axes] == ["doubling n=8", "doubling n=9"]
    assert [list(line.get_xdata()) for line in figure.axes[0].lines] == [[32, 64, 128]] * 2


def test_the_roofline_fits_its_marks_and_draws_the_cache_s_roof_where_it_applies():
    times = {1: {"base": {("warm", "graph"): 0.2, ("cold", "graph"): 2}}}
    run = made_up(times, nbytes=400_000)
    for mode, slopes in (("cold", [1000]), ("warm", [1000, 4000])):
        (panel,) = run.plot.roofline(mode).axes
        mark, *roofs = (line.get_xydata()[0] for line in panel.lines)
        assert [y / x for x, y in roofs] == pytest.approx(slopes)
        assert mark[1] / 2 < panel.get_ylim()[0] < mark[1] < panel.get_ylim()[1] < 20 * mark[1]


def test_the_roofline_labels_what_the_verdict_speaks_of_or_what_is_asked_for():
    run = made_up({1: {"base": 20, "new": 10}})
    for label, text in ((None, "new, 40%"), ("base", "base, 20%")):
        (found,) = run.plot.roofline(label=label).axes[0].texts
        assert found.get_text().startswith(text)


def test_marks_that_would_pile_up_get_a_panel_for_each_variant():
    run = made_up({n: {"base": 20, "new": 10} for n in range(20)})
    assert [panel.get_title("left") for panel in run.plot.roofline().axes] == ["p: base", "p: new"]


def test_versus_draws_against_the_rival():
    run = made_up({1: {"base": 20, "new": 10, "lib": 15}})
    figure = run.plot.versus("a library", run.versus("new", "lib"))
    assert "over a library" in figure.description
    assert tooltips(figure)[0].endswith("40% of the DRAM roof, 1.50× as fast as lib")
    assert "No case" in run.plot.versus("none", run.versus("new", [])).description


def test_a_figure_has_the_same_bytes_each_time_and_shares_no_id_with_another():
    run = made_up({1: {"base": 20, "new": 10}})
    first, again, other = (drawn(run, plot)._repr_html_() for plot in ("modes", "modes", "speedup"))
    ids = [set(re.findall(r' id="([^"]*)', each)) for each in (first, other)]
    assert first == again and ids[0] and not ids[0] & ids[1] and "<style" not in first


def test_a_notebook_s_own_charts_name_their_marks():
    run, table = made_up({1: {"base": 1}}), pd.DataFrame({"a": [1.0, 2.0]}, ["x", "y"])
    assert tooltips(heat_maps(run, "T", "", {"p": table}, "×"))[1] == "p, y, a: 2.00×"
    assert tooltips(stacked_bars(run, "T", "", {"p": table}))[1] == "p, y: a, 2.00 µs"
