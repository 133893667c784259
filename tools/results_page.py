"""Fills the measured figures into docs/results.md and the README, and draws the README's plot.

After a new recording, run `python tools/results_page.py`.
"""

import re

from metrics import ROOT, gaps, metrics, run

CARDS = ("h200", "h100")
# A row of a table whose columns are a metric's label, and its value on each card.
ROW = re.compile(r"^\| (?!figure|---)([^|]+) \|[^|]*\|[^|]*\|$", re.M)
MEASURED_TABLE = re.compile(r"^\| figure \| H200 \| H100 \|\n(\|.*\n)+", re.M)
RANKING = re.compile(r"(^\| problem \| shape \| time over floor.*\n.*\n)(\|.*\n)*", re.M)
# In the README, `<!--label-->value<!---->` is that metric on the first card.
NAMED = re.compile(r"<!--([^>]+)-->[^<]*<!---->")


def ranking(card):
    cases = gaps(card)
    least = cases.groupby("problem")["gain"].min()
    least = least.map("{:.2f}×".format, na_action="ignore").fillna("")
    for row in cases.sort_values("over", ascending=False).drop_duplicates("problem").itertuples():
        cells = f"{row.over:.1f} | {row.median_us - row.floor_us:.1f} | {least[row.problem]}"
        yield f"| `{row.problem}` | {row.shape} | {cells} |\n"


def labels(page):
    return [label for table in MEASURED_TABLE.finditer(page) for label in ROW.findall(table[0])]


def results(page):
    def row(found):
        cells = (metrics(card).get(found[1], "not recorded") for card in CARDS)
        return f"| {found[1]} | {' | '.join(cells)} |"

    page = MEASURED_TABLE.sub(lambda table: ROW.sub(row, table[0]), page)
    return RANKING.sub(lambda found: found[1] + "".join(ranking(CARDS[0])), page)


def readme(page):
    return NAMED.sub(lambda found: f"<!--{found[1]}-->{metrics(CARDS[0])[found[1]]}<!---->", page)


PAGES = {ROOT / "docs/results.md": results, ROOT / "README.md": readme}

if __name__ == "__main__":
    for path, filled in PAGES.items():
        path.write_text(filled(path.read_text()))
    shown = ["torch_compile", "torch", "tuned", "tuned_pdl"]
    part = run(CARDS[0], "nn_kernels").select(["rms_norm", "softmax"], variants=shown)
    part.plot.speedup().savefig(ROOT / "docs/speedup.png", dpi=110, metadata={"Software": None})
