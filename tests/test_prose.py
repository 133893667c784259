"""What a report says: its answer, its warnings, its losses, its source and its Markdown."""

import math

import matplotlib.image
import numpy as np
import pandas as pd
import pytest
from numba import cuda, float32, njit
from toys import ROOT, double, doubling, made_up, on_cpu, row

import perfkit as pk
from perfkit.report import markdown_cells, say

COLD, WARM, BATCHED = ("cold", "graph"), ("warm", "graph"), ("batched", "host")


def test_a_template_formats_numbers_and_keeps_values_as_text():
    text = say("{a}× and {b:.0%} of {c[k]}. Done.", a=1.23456, b=0.5, c={"k": "{a} <b>"}).text
    assert text == "1.23× and 50% of {a} <b>. Done."
    assert say("{a!r:>{w}} {b}", a="x", w=4, b=True).text == "'x' True"
    assert "at" not in say("It is {a}, e.g. at {b}. B is {b}.", a=None, b=3).text.split()
    assert say("{not a template} nan").text == "{not a template} nan"
    with pytest.raises(pk.UsageError, match="Did you mean 'gain'"):
        say("{gian}.", gain=1)


@pytest.mark.parametrize("missing", [math.nan, None, "", pd.NA, np.float32("nan")])
def test_a_sentence_without_its_data_goes_with_its_conclusion(missing):
    text = say("A is {a}. So it wins. B is {b}. So it loses.", a=missing, b=2).text
    assert text == "B is 2. So it loses. (2 sentences are left out, for lack of data.)"


def test_an_empty_comparison_and_an_absent_key_are_missing_data():
    nothing = made_up({1: {"base": 20}}).versus("base", [])
    for text in ("{v}.", "{v.geomean}×.", "{v.best[shape]}.", "{us[tuned]}."):
        assert "lacks the times" in say(text, v=nothing, us=pd.Series({"plain": 1.0})).text


def test_only_a_warning_that_changes_the_answer_leads():
    throttled = {"record": "conditions", "problem": "p", "shape": "n=1", "throttled": ["power"]}
    run = made_up({1: {"base": 20, "new": 10}}, extra=[throttled])
    assert (
        run.section.answer().text
        == "new is 2.00× as fast as base, and reaches 40% of the DRAM roof."
    )
    assert repr(run).index("is fastest") < repr(run).index("throttled")
    assert "throttled" in run.section.provenance().text
    wrong = made_up({1: {"base": 20, "new": "bad"}})
    assert all(
        text.startswith("Warning: new") for text in (wrong.section.answer().text, repr(wrong))
    )


def test_a_slower_rival_is_slower_and_the_frame_keeps_its_value():
    run = made_up({1: {"base": 10, "lib": 20}}, roles={"lib": "peer"})
    for text in (run.markdown(), run.versus("lib", "base")._repr_html_()):
        assert "slower" in text and "regressed" not in text
    assert row(run).verdict == run.versus("lib", "base").worst["verdict"] == "regressed"


def test_a_loss_in_any_mode_is_told():
    run = made_up({1: {"base": {COLD: 20, WARM: 5}, "new": {COLD: 10, WARM: 10}}})
    assert "new is slower than base at p n=1, warm: 0.50×" in run.section.losses().text
    on_host = {"base": {BATCHED: 50}, "a": {BATCHED: 20, WARM: 3}, "b": {BATCHED: 20, WARM: 6}}
    assert "b is slower than a at p n=1, warm: 0.50×" in made_up({1: on_host}).section.losses().text
    assert "No kernel lost" in made_up({1: {"base": 20, "new": 10}}).section.losses().text


def test_tables_give_the_share_of_the_roof_beside_the_time():
    run = made_up({1: {"base": 20, "new": 10}})
    assert "| 10.0 | 40% |" in run.markdown() and "10.0 (40%)" in run.section.times().text
    assert ">40%<" in run.versus("new", "base")._repr_html_()


def test_a_notebook_s_view_of_the_frame_has_the_times():
    with pd.option_context("display.max_columns", 20):
        assert "<th>median_us</th>" in made_up({1: {"base": 20}}).frame._repr_html_()


def test_wide_has_shape_keys_and_grid_parameters():
    def tiled(x, n, tile, kind):
        return x + x

    problem = pk.Problem("p", lambda rng, n, mode: {"x": rng.random(n)}, lambda x: 2 * x)
    variants = pk.grid(tiled, tile=[(8, 4)], kind=["a, b=c", "7"])
    wide = on_cpu(
        [double, {"mine": variants[0]}, variants[1]], problem, [{"n": 4, "mode": "x"}]
    ).wide()
    assert " ".join(list(wide)[:8]) == "problem shape n shape_mode variant tile kind mode"
    assert wide["n"].tolist() == [4] * 3 and wide["tile"].tolist()[1:] == [(8, 4)] * 2
    assert wide.query("kind == 'a, b=c'")["variant"].tolist() == ["mine"] and wide["kind"][2] == "7"


def test_wide_reads_the_parameters_of_an_older_file_from_the_names():
    wide = made_up({1: {"base": 9, "k(threads=64, tile=(8, 4), kind=row)": 5}}).wide()
    assert wide.loc[1, ["threads", "tile", "kind"]].tolist() == [64, (8, 4), "row"]
    assert wide["threads"].dtype == "Int64"


def test_builtins_keeps_each_baseline_and_refuses_a_misspelt_variant():
    found = pk.builtins(["softmax", "gemv_q8"], keep=["tuned", "torch_compile"])
    assert [list(variants) for _, variants in found.values()] == [
        ["three_pass", "tuned", "torch_compile"],
        ["row", "tuned"],
    ]
    with pytest.raises(pk.UsageError, match="Did you mean 'tuned'"):
        pk.builtins(["softmax"], keep=["tunde"])


def test_source_is_folded_and_highlighted_for_each_language():
    run = pk.load(ROOT / "data/h200/pytorch_kernel.jsonl")
    triton, cpp = (run.section.source(name) for name in ("fused", "tiled(TILE=16)"))
    assert "add_rms_norm in notebooks/pytorch_kernel.ipynb" in triton.text
    assert '<span class="k">def</span>' in triton.html and triton.html.startswith("<details>")
    assert '<span class="k">for</span>' in cpp.html and "```cuda" in cpp.markdown
    numba = pk.load(ROOT / "data/h200/nn_kernels.jsonl").select("softmax").section.variants()
    assert "in perfkit/kernels/softmax.py, line " in numba.html
    assert "holds no source" in made_up({1: {"base": 1}}).section.source().text


def test_source_stays_text_and_within_a_size():
    source = {"record": "source", "problem": "p", "path": "<i>.py", "line": 1, "name": "k"}
    names = [f"k{at}" for at in range(60)]
    source |= {"variants": names, "text": "x = '</pre><script>```'\n" * 2000}
    block = made_up({1: dict.fromkeys(names, 5)}, extra=[source]).section.source()
    assert (
        "<script" not in block.html and "<i>" not in block.html and "````python" in block.markdown
    )
    assert len(block.html) < 1.5e6 and "shown above, under k0" in block.html


@njit
def helper(value):
    return value.no_such_field


def mistyped(x, out):
    out[0] = x[0] + "a"


@pytest.mark.parametrize("target", ["cpu", "cuda", "helper"])
def test_a_typing_error_names_the_faulty_line(target):
    def wrapper(x, out):
        if target == "cuda":
            cuda.compile_ptx(mistyped, (float32[:], float32[:]), cc=(9, 0))
        njit(mistyped if target == "cpu" else lambda x, out: helper(x[0]))(x, out)

    fn, code = (helper.py_func, "value.no_such_field") if target == "helper" else (mistyped, '"a"')
    line = fn.__code__.co_firstlineno + 1 + (target == "helper")
    reason = row(on_cpu([wrapper])).reason
    assert f"(line {line}: " in reason and reason.endswith(f"{code})") and "…" not in reason


def test_a_function_that_a_notebook_has_since_redefined_is_pointed_out():
    scope = {"get_ipython": None}
    exec("def mine(x): return x + x\nvariants = [mine]\ndef mine(x): return 0 * x", scope)
    with pytest.warns(UserWarning, match="earlier definition of mine"):
        on_cpu(scope["variants"], doubling)


def test_markdown_embeds_its_pictures_and_loads_none(tmp_path):
    (tmp_path / "notebooks").mkdir()
    matplotlib.image.imsave(tmp_path / "my tiles.png", np.eye(4))
    (tmp_path / "secret.txt").write_text("no picture")
    text = '![a](../my%20tiles.png) <img width=9 src="../my tiles.png"> ![c](attachment:c.png) '
    text += "![d](https://example.org/d.png) ![e](absent.png) ![f](../secret.txt)"
    page = markdown_cells.render(text, tmp_path / "notebooks", {"c.png": {"image/png": "AAAA"}})
    assert page.count("<img") == page.count('src="data:image/png;base64,') == 3
    assert '<a href="https://example.org/d.png">' in page and page.count("there is no picture") == 2


def test_formulas_are_drawn(tmp_path):
    text = r"Inline $a \le \frac{b}{2}$, `$code$`, and" + "\n\n"
    text += (
        r"$$\begin{aligned} t &= \sum_i x_i \\ &= 3 \end{aligned}$$" + "\n\n" + r"$\nosuch{<b>}$"
    )
    page = markdown_cells.render(text, tmp_path)
    assert page.count("<svg") == 3 and "<code>$code$</code>" in page
    assert r"<code>\nosuch{&lt;b&gt;}</code>" in page
