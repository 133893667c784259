"""Fills the figures into docs/results.md and the README, and draws the README's plot.

After a new recording, run `python tests/results_page.py`.
"""

import re

from figures import figures, gaps, run
from toys import ROOT

CARDS = ("h200", "h100")
ROW = re.compile(r"^\| (?!figure|---)([^|]+) \|([^|]*)\|[^|]*\|[^|]*\|$", re.M)
RANKING = re.compile(r"(^\| problem \|.*\n.*\n)(\|.*\n)*", re.M)
NUMBER = r"\d[\d.]*"


def misses(goal, card, text):
    """A goal is an upper bound if it says so. One in brackets is the H100's own."""
    bounds = re.findall(NUMBER, goal.replace("H100", ""))
    if " of " in text:
        hits, count = map(int, text.split(" of "))
        values, bounds = [100 * hits / count], bounds or ["100"]
    else:
        values = [float(value) for value in re.findall(NUMBER, text)]
    if not bounds:
        return False
    bound = float(bounds[-1 if card == "h100" else 0])
    return (
        max(values) > bound
        if goal.startswith(("at most", "within", "under"))
        else min(values) < bound
    )


def cell(label, goal, card):
    if (text := figures(card).get(label)) is None:
        return "not recorded"
    return f"**{text}, missed**" if misses(goal.strip(), card, text) else text


def ranking(card):
    cases = gaps(card)
    least = (
        cases.groupby("problem")["gain"].min().map("{:.2f}×".format, na_action="ignore").fillna("")
    )
    for row in cases.sort_values("over", ascending=False).drop_duplicates("problem").itertuples():
        cells = f"{row.over:.1f} | {row.median_us - row.floor_us:.1f} | {least[row.problem]}"
        yield f"| `{row.problem}` | {row.shape} | {cells} |\n"


def results(page):
    def row(found):
        label, goal = found.groups()
        return f"| {label} |{goal}| {' | '.join(cell(label, goal, card) for card in CARDS)} |"

    return RANKING.sub(lambda found: found[1] + "".join(ranking(CARDS[0])), ROW.sub(row, page))


def readme(page):
    found = {label: text.split("; ") for label, text in figures(CARDS[0]).items()}
    wanted = [
        *found["small operations, geometric mean"],
        *found["small operations with PDL"],
        *found["small operations, worst case"],
        *found["over llama.cpp, 20 cases"],
        *found["its time over `read_floor`'s, m = 1, large shapes"],
        *found["the GEMM over the better peer, at 512; 4096"],
        found["the tuned layer over the better peer; worst case"][0],
        *found["wrong kernels caught"],
        *found["honest cases passed"],
        *found["`improved` or `regressed` against itself"],
        *found["a loss of 5% found"],
    ]
    before, headline, after = re.split(r"(?<=## Headline figures\n)([^#]*)", page)
    first, *rest = re.split(r"\d+\.\d+×?|\d+ of \d+", headline)
    return before + first + "".join(map("".join, zip(wanted, rest, strict=True))) + after


PAGES = {ROOT / "docs/results.md": results, ROOT / "README.md": readme}

if __name__ == "__main__":
    for path, filled in PAGES.items():
        path.write_text(filled(path.read_text()))
    shown = ["torch_compile", "torch", "tuned", "tuned_pdl"]
    part = run(CARDS[0], "nn_kernels").select(["rms_norm", "softmax"], variants=shown)
    part.plot.speedup().savefig(ROOT / "docs/speedup.png", dpi=110, metadata={"Software": None})
