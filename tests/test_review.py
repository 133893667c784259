"""`perfkit show` and `perfkit diff`. Their runs are made up, except those under drift/."""

import copy
import cProfile
import csv
import io
import json
import pstats
import re
import tracemalloc

import mistune
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from test_run import Parsed
from toys import CARD, ROOT, made_up

import perfkit as pk
from perfkit.cli import main
from perfkit.report.diff import Diff
from perfkit.runs import reader
from perfkit.runs.diff import Pair

OLD = {1: {"base": 20, "up": 10, "down": 10, "drifts": 10, "gone": 5, "breaks": 5, "mended": "x"}}
NEW = {1: {"base": 20, "up": 12, "down": 8, "drifts": 10.5, "fresh": 5, "breaks": "y", "mended": 5}}
NAMES = ["<script>", "a|b", "$x^$", "=1+1", "_under", "中文", "\x1b[2J"]


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Saves the runs that it is given by name, and gives the exit code and both outputs."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments, **runs):
        for name, run in runs.items():
            (run if isinstance(run, pk.Run) else made_up(run)).save(name)
        return main(list(map(str, arguments))), *capsys.readouterr()

    return call


def changed(run, **start):
    return pk.Run([run.records[0] | start, *run.records[1:]])


def kinds(out):
    return {row["variant"]: row["change"] for row in csv.DictReader(io.StringIO(out))}


def test_diff_lists_every_kind_in_order(cli):
    new = changed(made_up(NEW), card=CARD | {"driver": "later"}, versions={"numba": "9"})
    code, out, _ = cli("diff", "old", "new", old=OLD, new=new)
    order = ["Regressions", "up", "Improvements", "down", "New", "fresh", "Missing", "gone"]
    order += ["Newly failing", "breaks", "Newly passing", "mended", "driver +none +later", "numba"]
    assert code == 0 and re.search(".*".join(order), out, re.S) and "drifts" not in out
    assert (
        kinds(cli("diff", "old", "new", "--format", "csv", "--drift", "2%")[1])["drifts"]
        == "regressed"
    )


@pytest.mark.parametrize(
    ("new", "code"),
    [
        ({"a": 10.7}, 0),
        ({"a": 11}, 1),
        ({"a": 5}, 0),
        ({"a": "wrong"}, 1),
        ({"b": 9}, 2),
        ({"a": 10, "b": "wrong"}, 1),
    ],
)
def test_fail_on_regression(cli, new, code):
    assert (
        cli("diff", "old", "new", "--fail-on-regression", old={1: {"a": 10}}, new={1: new})[0]
        == code
    )


@pytest.mark.parametrize(
    ("role", "series", "old", "fine", "too_slow"),
    [
        ("kernel", ("cold", "graph"), 1, 1.14, 1.2),
        ("peer", ("cold", "graph"), 10, 11.8, 12.3),
        ("kernel", ("batched", "host"), 10, 17, 18),
        ("peer", ("solo", "host"), 10, 39, 41),
    ],
)
def test_each_kind_of_row_has_its_drift(role, series, old, fine, too_slow):
    before, *afters = (
        made_up({1: {"a": {series: us}}}, roles={"a": role}) for us in (old, fine, too_slow)
    )
    assert [Diff([Pair("", before, after)]).alarming for after in afters] == [False, True]


def test_the_host_s_drift_hides_nothing_in_the_plot_or_the_mean():
    old, new = (
        made_up(
            {
                n: {"a": {("solo", "host"): host, ("cold", "graph"): cold if n else 10}}
                for n in range(25)
            }
        )
        for host, cold in ((10, 10), (15, 12))
    )
    changes = Diff([Pair("", old, new)])
    assert "1.19" in changes.answer().text
    assert all("cold" in label.get_text() for label in changes.plot().axes[0].get_yticklabels())


def test_other_cards_and_other_clocks_never_regress(cli):
    other = changed(made_up({1: {"a": 30, "b": 1}}), card=CARD | {"name": "Other"})
    code, out, _ = cli(
        "diff", "old", "new", "--fail-on-regression", old={1: {"a": 10, "b": 9}}, new=other
    )
    assert code == 0 and "compares cards, Test Card to Other" in out
    assert "Slower (1)" in out and "Faster (1)" in out and "Regressions" not in out
    code, out, _ = cli(
        "diff", "old", "new", "--fail-on-regression", new={1: {"a": {("cold", "held"): 30}}}
    )
    assert code == 0 and "now by the held clock" in out


def test_two_recordings_of_the_same_code_raise_no_alarm(cli):
    first, second = (ROOT / "tests/drift" / name for name in ("first", "second"))
    for old, new in ((first, second), (second, first)):
        code, out, _ = cli("diff", old, new, "--fail-on-regression", "--format", "csv")
        rows = [row for row in csv.DictReader(io.StringIO(out)) if row["ratio"]]
        assert code == 0 and len(rows) > 200 and {row["code"] for row in rows} == {"same"}
        assert {row["change"] for row in rows} <= {"unchanged", "inconclusive"}
    assert cli("diff", first, second, "--fail-on-regression", "--drift", "0")[0] == 1


def test_folders_pair_by_place_and_else_by_name(cli):
    runs = {
        "a b/data/h200/one.jsonl": OLD,
        "a b/data/h200/two.jsonl": {1: {"lone": 1}},
        "c/one.jsonl": NEW,
    }
    found = kinds(cli("diff", "a b", "c", "--format", "csv", **runs)[1])
    assert (found["up"], found["lone"]) == ("regressed", "missing")
    assert "the whole run h200/two" in (out := cli("diff", "a b", "c")[1]) and "lone" not in out


def test_names_stay_text_in_every_format(cli, tmp_path):
    old, new = (made_up({1: dict.fromkeys(NAMES, us)}, problem="<b>|") for us in (10, 20))
    markdown, shown = (
        mistune.create_markdown(escape=False, plugins=["table", "math"]),
        [*NAMES[:-1], r"\x1b[2J"],
    )
    for command in (["show", "new"], ["diff", "old", "new", "--html", "a page.html"]):
        text, sheet, comment = (
            cli(*command, "--format", form, old=old, new=new)[1]
            for form in ("table", "csv", "markdown")
        )
        assert "\x1b" not in text + sheet + comment and all(name in text for name in shown)
        assert {row["variant"] for row in csv.DictReader(io.StringIO(sheet))} == {
            *shown,
            "'=1+1",
        } - {"=1+1"}
        parsed = Parsed(markdown(comment))
        assert not {"script", "b", "span", "em"} & set(parsed.tags) and all(
            n in parsed.text for n in shown
        )
    page = (tmp_path / "a page.html").read_text()
    assert not {"script", "b"} & set(Parsed(page).tags)
    plot = Parsed(re.search("<svg.*</svg>", page, re.S)[0])
    assert "script" not in plot.tags and all(name in plot.text for name in shown)


def test_the_page_survives_nothing_to_plot_and_replaces_only_its_like(cli, tmp_path):
    for _ in range(2):
        assert (
            cli("diff", "old", "new", "--html", "p", old={1: {"a": 1}}, new={2: {"a": 1}})[0] == 0
        )
    assert "No row has a time in both" in (tmp_path / "p").read_text()
    assert cli("diff", "old", "new", "--html", "old")[0] == 2 and pk.load("old").complete


def test_show_keeps_one_problem_or_mode(cli):
    path = ROOT / "data/h200/decode_step.jsonl"
    out = cli("show", path, "--problem", "glu", "--mode", "warm", "--format", "csv")[1]
    assert {(r["problem"], r["mode"]) for r in csv.DictReader(io.StringIO(out))} == {
        ("glu", "warm")
    }
    assert "Did you mean 'glu'" in cli("show", path, "--problem", "gluu")[2]


def test_markdown_fits_a_comment(cli):
    old, new = ({n: {"v" * 400: us} for n in range(200)} for us in (10, 20))
    for command in (["show", "new"], ["diff", "old", "new"]):
        out = cli(*command, "--format", "markdown", old=old, new=new)[1]
        assert 20_000 < len(out) < 65_536 and "100 more" in out


START = '{"record": "run_start", "format": 1}\n'
WIDE = made_up({1: {"a": 1}}).records[6]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        ("\x89PNG\0", "not a perfkit run file"),
        (START.replace("1", "2"), "Upgrade"),
        (START + '{"later": ' + "[" * 100_000 + "\n", "nests over 64 deep"),
        (START + '"' + "x" * 2**21, "MiB long"),
        (START + "\n" * 2**23, "over 4 MiB"),
        (
            START + json.dumps(WIDE | {"shapes": [{}] * 2000, "variants": WIDE["variants"] * 2000}),
            "rows",
        ),
    ],
    ids=range(7),
)
def test_a_bad_file_gets_one_line_and_exit_2(cli, tmp_path, monkeypatch, content, words):
    monkeypatch.setattr(reader, "LONGEST_LINE", 1 << 20)
    monkeypatch.setattr(reader, "MAX_BYTES", 4 << 20)
    (tmp_path / "bad").write_text(content)
    for command in (["show", "bad"], ["diff", "good", "bad"]):
        code, out, err = cli(*command, good=OLD)
        assert (code, out, err.count("\n")) == (2, "", 1) and words in err


def test_a_cut_off_file_and_one_in_utf_16(cli, tmp_path):
    whole = cli("show", "run", run=OLD)[1]
    text = (tmp_path / "run").read_text()
    (tmp_path / "wide").write_text(text, "utf-16")
    (tmp_path / "cut").write_text(text[: len(text) // 2])
    assert cli("show", "wide") == (0, whole, "")
    for command in (["show", "cut"], ["diff", "run", "cut"]):
        code, out, err = cli(*command)
        assert code == 0 and "incomplete" in out and err.startswith("perfkit: cut was cut off")
    assert cli("diff", "run", "cut", "--fail-on-regression")[0] == 2


RECORDS = [json.loads(line) for line in (ROOT / "tests/formats/1.jsonl").read_text().splitlines()]


def places(value, path=()):
    items = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value[:1])
        if isinstance(value, list)
        else ()
    )
    return [deeper for key, item in items for deeper in [(*path, key), *places(item, (*path, key))]]


FIRSTS = {record["record"]: at for at, record in reversed(list(enumerate(RECORDS)))}
PLACES = [path for at in FIRSTS.values() for path in places(RECORDS[at], (at,))]


@settings(max_examples=150)
@given(
    st.sampled_from(PLACES),
    st.sampled_from([None, "", "x", -1, 0, 7, 1e308, 10**400, True, [], [[]], {}]),
)
def test_any_damaged_field_is_read_or_refused(tmp_path_factory, place, value):
    records = inner = copy.deepcopy(RECORDS)
    for key in place[:-1]:
        inner = inner[key]
    inner[place[-1]] = value
    (path := tmp_path_factory.mktemp("damaged") / "run").write_text(
        "\n".join(map(json.dumps, records))
    )
    assert main(["show", str(path)]) == main(["diff", str(path), str(path)]) in (0, 2)


def test_ten_times_the_rows_cost_about_ten_times_as_much(cli):
    """Calls are counted, since a clock would make this test flaky."""
    costs = []
    for count in (3, 10, 100):
        for seed, name in enumerate(["old", "new"]):
            made_up({n: {"a": 9, "b": 5} for n in range(count)}, seed=count + seed).save(name)
        tracemalloc.start()
        with cProfile.Profile() as profile:
            cli("show", "new", "--problem", "p")
            cli("diff", "old", "new")
        costs.append((pstats.Stats(profile).total_calls, tracemalloc.get_traced_memory()[1]))
        tracemalloc.stop()
    assert all(large < 11 * small for small, large in zip(*costs[1:], strict=True))
