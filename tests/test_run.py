"""Runs with known times: their frames, comparisons, files and text."""

import csv
import io
import json
import math
from html.parser import HTMLParser

import mistune
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import ROOT, add, double, made_up, on_cpu, row

import perfkit as pk
from perfkit.report import say, table

TIMES = {1: {"base": 20, "fast": 10, "lib": 15}, 2: {"base": 20, "fast": 25, "lib": 20}}


@pytest.fixture
def run():
    return made_up(TIMES, roles={"lib": "peer"})


def test_rates_floors_and_verdicts(run):
    assert run.frame["verdict"].tolist()[1:] == [
        "improved",
        "improved",
        "baseline",
        "regressed",
        "within-noise",
    ]
    fast = row(run, "fast")
    assert (fast.speedup, fast.gb_s, fast.floor_us, fast.roof_share) == pytest.approx(
        (2, 400, 4, 0.4), 0.01
    )
    assert fast.roof == "dram_read" and not fast.above_roof


def test_warm_rows_that_fit_use_the_l2_roof_and_a_launch_is_the_least_floor():
    run = made_up({1: {"a": {("warm", "graph"): 2, ("cold", "graph"): 2}}}, nbytes=400_000)
    assert run.frame["roof"].tolist() == ["l2", "dram_read"] and set(run.frame["floor_us"]) == {1}


def test_a_rate_above_the_roof_is_flagged():
    run = made_up({1: {"base": 20, "magic": 2}})
    assert row(run).above_roof and "above the measured roof, for magic" in run.markdown()


def test_a_ratio_never_mixes_clocks():
    graph, held, host = ("cold", "graph"), ("cold", "held"), ("batched", "host")
    run = made_up(
        {1: {"base": {graph: 10, held: 12, host: 50}, "held": {held: 12}, "host": {host: 100}}}
    )
    assert row(run, "base").median_us == pytest.approx(10, 0.01)
    assert (row(run, "held").clock, row(run, "held").verdict) == ("held", "within-noise")
    assert (row(run, "host")["mode"], row(run, "host").speedup) == (
        "batched",
        pytest.approx(0.5, 0.01),
    )
    assert run.versus("held", "host").frame.empty


def test_versus(run):
    found = run.versus("fast", "lib")
    assert (
        found.geomean == pytest.approx((1.5 * 0.8) ** 0.5, 0.01) and found.worst["shape"] == "n=2"
    )
    assert run.versus(["base", "fast"], "lib").frame["variant"].tolist() == ["fast", "base"]
    with pytest.raises(pk.Error, match="Did you mean 'fast'"):
        run.versus("fats", "lib")


def test_require(run):
    run.select(shapes=[{"n": 1}]).require("fast", faster_by=1.9)
    with pytest.raises(pk.Error, match="n=2"):
        run.require("fast", faster_by=1.05)
    with pytest.raises(AssertionError, match="failed at p n=1: bad"):
        made_up({1: {"base": 20, "new": "bad"}}).require("new")
    with pytest.raises(pk.Error, match="no speedup"):
        made_up({1: {"base": "bad", "new": 20}}).require("new", faster_by=1)


def test_require_trusts_no_interval_of_a_few_rounds():
    records = made_up({1: {"base": 20, "new": 10}}).records

    def with_blocks(count):
        return pk.Run([each for each in records if each.get("block", 0) < count])

    with_blocks(4).require("new", faster_by=1.5)
    with_blocks(3).require("new")
    with pytest.raises(pk.Error, match="needs at least 4 rounds"):
        with_blocks(3).require("new", faster_by=1.5)


def test_a_kernel_that_is_wrong_at_one_shape_hides_no_loss_at_another():
    times = {1: {"right": 20, "risky": 5, "lib": 10}, 2: {"right": 20, "risky": "bad", "lib": 30}}
    run = made_up(times, roles={"lib": "peer"})
    assert run.versus(["right", "risky"], "lib").frame["variant"].tolist() == ["right", "right"]
    assert "n=1, the best kernel, right, is behind lib" in run.section.losses().text
    assert run.versus("risky", "lib").geomean == pytest.approx(2, 0.01)
    assert run.versus("right", ["risky", "lib"]).frame["other"].tolist() == ["risky", "lib"]


def test_a_missing_value_is_a_dash_whatever_its_type():
    tables = [pk.report.table([{"n": value, "m": 1}]).text for value in (pd.NA, math.nan, None)]
    assert len(set(tables)) == 1 and pk.report.number(pd.NA) == pk.report.number(None)


def test_select_can_change_the_baseline(run):
    part = run.select(variants=["lib", "fast"], shapes=["n=1"])
    assert part.frame["speedup"].tolist() == pytest.approx([1, 1.5], 0.01)


def test_the_verdict_follows_the_numbers(run):
    text = run.section.verdict().text
    assert "fast is fastest" in text and "worst shape is n=2, at 0.80×" in text
    assert "fast is slower than base at p n=2" in run.section.losses().text
    assert "no variant is shown to beat base" in made_up({1: {"base": 10, "slow": 20}}).markdown()
    overlapped = made_up({1: {"base": 20, "a": 10, "a_pdl": 5}}).markdown()
    assert "a is fastest" in overlapped and "With PDL, a_pdl is at 4.00×" in overlapped
    assert (
        "fastest"
        not in made_up({1: {"base": 20, "new": 5}, 2: {"base": 20, "new": "bad"}}).markdown()
    )


def test_throttling_and_other_processes_are_reported():
    noted = {
        "record": "conditions",
        "problem": "p",
        "shape": "n=1",
        "throttled": ["power cap"],
        "others": 2,
    }
    text = made_up(TIMES, extra=[noted]).markdown()
    assert "throttled (power cap) during p n=1" in text and "2 other processes" in text


def test_the_modes_table_marks_times_under_the_dispatch_floor():
    solo, cold = ("solo", "host"), ("cold", "graph")
    run = made_up({1: {"short": {solo: 10, cold: 2}, "long": {solo: 30, cold: 25}}})
    *_, short, long = run.section.modes().text.splitlines()
    assert "is 20.0 µs" in run.section.modes().text and "†" in short and "†" not in long


@pytest.mark.parametrize("plot", ["speedup", "throughput", "roofline", "noise", "modes"])
@pytest.mark.parametrize("times", [TIMES, {1: {"base": "bad"}}, {1: {"_a": 9, "$x^$": 5}}])
def test_plots_name_their_card_and_survive_odd_runs(plot, times):
    figure = getattr(made_up(times).plot, plot)()
    assert "Test Card" in figure.get_suptitle() and "<svg" in figure._repr_html_()


def test_the_speedup_plot_draws_the_frame_in_steady_colours(run):
    lines = run.plot.speedup().axes[0].containers
    assert list(lines[0][0].get_xdata()) == pytest.approx([2, 0.8], 0.01)
    (alone,) = run.select(variants=["base", "lib"]).plot.speedup().axes[0].containers
    assert alone[0].get_color() == lines[1][0].get_color() != lines[0][0].get_color()


class Parsed(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


@given(
    st.lists(st.sampled_from([*"<>&|*_`[]()!#$\\~-+=1. a你", "<script>", "&amp;"]), min_size=1).map(
        "".join
    )
)
def test_text_stays_text(text):
    words = " ".join(text.split())
    markdown = mistune.create_markdown(escape=False, plugins=["strikethrough", "math"])
    for source in (say(text).html, markdown(say(text).markdown)):
        parsed = Parsed(source)
        assert set(parsed.tags) <= {"p"} and parsed.text.strip() == words
    assert set(Parsed(table([{text: text}]).html).tags) == {
        "div",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
    }


def test_hostile_names_reach_every_section_as_text():
    name = "<script>|x"
    run = made_up({1: {"base": 20, name: 30, "bad": "<img src=x>"}}, problem="<b>")
    parts = ["summary", "variants", "correctness", "modes", "losses"]
    tags = Parsed("".join(getattr(run.section, part)().html for part in parts)).tags
    assert not {"script", "img", "b"} & set(tags)
    rendered = Parsed(mistune.create_markdown(escape=False, plugins=["table"])(run.markdown()))
    assert rendered.tags.count("td") == 3 * rendered.tags.count("th") and name in rendered.text
    assert name in [cells[3] for cells in csv.reader(io.StringIO(run.frame.to_csv()))]


def test_a_saved_run_loads_the_same_and_holds_no_paths(tmp_path):
    def misses(x):
        (tmp_path / "my folder" / "weights.bin").read_bytes()

    run, path = on_cpu([double, add, misses]), tmp_path / "a b" / "run.jsonl"
    run.save(path)
    pd.testing.assert_frame_equal(pk.load(path).frame, run.frame)
    first, *_, last = map(json.loads, path.read_text().splitlines())
    assert (first["record"], first["format"], last["record"]) == ("run_start", 1, "run_end")
    assert "weights.bin" in row(run).reason and tmp_path.name not in path.read_text()


def test_files_as_other_tools_leave_them(run, tmp_path):
    run.save(path := tmp_path / "run.jsonl")
    lines = [json.dumps(json.loads(line) | {"later": 1}) for line in path.read_text().splitlines()]
    lines.insert(3, '{"record": "from_the_future", "problem": "p", "shape": "n=1"}')
    path.write_bytes(b"\xef\xbb\xbf" + "\r\n\r\n".join(lines).encode())
    pd.testing.assert_frame_equal(pk.load(path).frame, run.frame)


@pytest.mark.filterwarnings("ignore:.*cut off")
@given(share=st.floats(0, 1))
def test_a_file_cut_anywhere_after_its_first_line_loads(share, tmp_path_factory):
    made_up({1: {"base": 20, "new": 10}}).save(path := tmp_path_factory.mktemp("cut") / "run.jsonl")
    start, rest = path.read_bytes().split(b"\n", 1)
    path.write_bytes(start + b"\n" + rest[: int(share * (len(rest) - 2))])
    run = pk.load(path)
    assert not run.complete and "incomplete" in run.markdown()


START = '{"record": "run_start", "format": 1}\n'


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "Cannot read"),
        ("", "is empty"),
        ("a,b\n1,2\n", "not a perfkit run file"),
        ("[" * 100_000, "not a perfkit run file"),
        (START.replace("1", "2"), "Upgrade"),
        (START + 'garbage\n{"record": "run_end"}\n', "line 2"),
        (START + '{"record": "sweep"}\n', "damaged record"),
    ],
    ids=range(7),
)
def test_bad_files(content, words, tmp_path):
    if content is not None:
        (tmp_path / "run.jsonl").write_text(content)
    with pytest.raises(pk.Error, match=words):
        pk.load(tmp_path / "run.jsonl")


def test_a_run_with_no_rows_has_the_column_types_of_any_other():
    whole = pk.load(ROOT / "tests/formats/1.jsonl")
    assert whole.select([]).frame.dtypes.to_dict() == whole.frame.dtypes.to_dict()
