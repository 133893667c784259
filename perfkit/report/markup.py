"""Prose and tables that come out as HTML, Markdown or plain text. Text in them stays text."""

import html
import math
import numbers
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypedDict

import pandas as pd

from perfkit.report import sentences

NOTHING = "–"
NO_DATA = "This run lacks the times for what would be said here."
MARKDOWN_SIGNS = re.compile(r"[\\`*\[\]<>|$~&#!@]|(?<![^\W_])_|_(?![^\W_])|^[-+=]")
# GitHub links @name, #12 and GH-12 after it has rendered the Markdown, so a backslash is no help.
MENTIONS = re.compile(r"@(?=\w)|(?:#|\bGH-)(?=\d)", re.IGNORECASE)
ZERO_WIDTH_SPACE = "&#8203;"
UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
# GitHub takes 65,536 characters in a comment.
COMMENT_LENGTH = 60_000
# A block's highlights go into a notebook's outputs under this MIME type, which no viewer shows.
HIGHLIGHTS_TYPE = "application/vnd.perfkit.highlights+json"


class Highlights(TypedDict, total=False):
    """What the index may show of a report. A figure is SVG, or else PNG in base64."""

    answer: str
    verdict: str
    figure_alt: str
    figure_svg: str
    figure_png: str


class Displayable(Protocol):
    """Anything that a notebook can show as HTML."""

    def _repr_html_(self) -> str: ...


@dataclass(frozen=True, repr=False)
class Block:
    """Displays itself in a notebook. Blocks add up to a longer one."""

    html: str = ""
    markdown: str = ""
    text: str = ""
    highlights: Highlights = field(default_factory=Highlights, compare=False)

    def __add__(self, other: "Block") -> "Block":
        return joined([self, other])

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        # The class keeps JupyterLab from reading dollar signs as mathematics.
        return f'<div class="perfkit tex2jax_ignore mathjax_ignore">{self.html}</div>'

    def _repr_mimebundle_(self, **_: object) -> dict[str, object]:
        return {HIGHLIGHTS_TYPE: self.highlights} if self.highlights else {}


def joined(blocks: Iterable[Block]) -> Block:
    """Their sum, with each text copied only once. The first highlight of each kind stands."""
    parts = list(blocks)
    highlights = Highlights()
    for part in parts:
        highlights = part.highlights | highlights
    return Block(
        "".join(part.html for part in parts),
        "\n\n".join(part.markdown for part in parts if part.markdown),
        "\n\n".join(part.text for part in parts if part.text),
        highlights,
    )


def number(value: Any, unit: str = "") -> str:
    """Three significant digits, or a whole number, or a dash where there is no value."""
    if value is None or value is pd.NA or math.isnan(value):
        return NOTHING
    if isinstance(value, numbers.Integral) or 99.95 <= abs(value) < 1e15:
        return f"{value:,.0f}{unit}"
    return (f"{value:#.3g}" if value else "0") + unit


def printable(text: str) -> str:
    """Control characters would steer a terminal, and half of a surrogate pair cannot be written."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def _line(text: object) -> str:
    return printable(" ".join(str(text).split()))


def _width(text: str) -> int:
    """The columns that a terminal gives it."""
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(letter) in "WF" else 1 for letter in text)


def _markdown(text: str) -> str:
    escaped = MARKDOWN_SIGNS.sub(lambda sign: "\\" + sign[0], text)
    escaped = MENTIONS.sub(rf"\g<0>{ZERO_WIDTH_SPACE}", escaped)
    return re.sub(r"^(\d+)([.)] )", r"\1\\\2", escaped)  # It would start a numbered list.


def say(text: str, kind: Literal["", "answer", "warning", "note"] = "", **values: object) -> Block:
    """A paragraph. The first sentence of a report's first answer stands in the index.

    With `values`, `text` is a template as for `str.format`, in which a plain number goes through
    `number`. A sentence whose value is missing (None, NaN or empty) is left out, with a remark.
    """
    if values:
        kept, left_out = sentences.filled(text, values, number)
        count = f"{left_out} sentences are" if left_out > 1 else "A sentence is"
        remark = f"({count} left out, for lack of data.)"
        text = " ".join([*kept, remark] if left_out else kept) if kept else NO_DATA
    text = _line(text)
    if kind == "warning":
        text = f"Warning: {text}"
    style = f' class="{html.escape(kind)}"' if kind else ""
    highlights = Highlights(answer=text) if kind == "answer" else Highlights()
    return Block(f"<p{style}>{html.escape(text)}</p>", _markdown(text), text, highlights)


def heading(text: str) -> Block:
    text = _line(text)
    return Block(f"<h2>{html.escape(text)}</h2>", f"### {_markdown(text)}", text)


def bullets(items: Iterable[str], kind: str = "") -> Block:
    lines = [_line(item) for item in items]
    if not lines:
        return Block()
    return Block(
        (f'<ul class="{kind}">' if kind else "<ul>")
        + "".join(f"<li>{html.escape(line)}</li>" for line in lines)
        + "</ul>",
        "\n".join(f"- {_markdown(line)}" for line in lines),
        "\n".join(f"- {line}" for line in lines),
        Highlights(verdict=lines[0]) if kind == "verdict" else Highlights(),
    )


def fold(title: str, inside: Displayable) -> Block:
    """A block or a figure that the reader opens by clicking on its title."""
    if not isinstance(inside, Block):
        inside = Block(inside._repr_html_())
    summary = f"<details><summary>{html.escape(_line(title))}</summary>"
    return Block(
        f"{summary}{inside.html}</details>",
        f"{summary}\n\n{inside.markdown}\n\n</details>",
        f"{title}\n\n{inside.text}",
    )


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    is_number = value is None or value is pd.NA or isinstance(value, numbers.Real)
    return number(value) if is_number else _line(value)


def table(rows: pd.DataFrame | Iterable[Mapping[str, object]], group: int = 0) -> Block:
    """A table. In its first `group` columns, a value that repeats the row above is left out."""
    frame = rows if isinstance(rows, pd.DataFrame) else pd.DataFrame(list(rows), dtype=object)
    if frame.empty:
        return Block()
    head = [_line(name) for name in frame.columns]
    cells = [[_cell(value) for value in row] for row in frame.astype(object).to_numpy().tolist()]
    numeric = re.compile(rf"[-+]?\d[\d,.e+-]*\s?\S{{0,4}}( \(.*\))?|{NOTHING}|")
    right = [all(numeric.fullmatch(row[at]) for row in cells) for at in range(len(head))]
    body = [
        [
            "" if i and at < group and row[: at + 1] == cells[i - 1][: at + 1] else c
            for at, c in enumerate(row)
        ]
        for i, row in enumerate(cells)
    ]

    def html_row(row: list[str], tag: str) -> str:
        rule = ' class="first"' if tag == "td" and any(row[:group]) else ""
        sides = ["right" if is_numeric else "left" for is_numeric in right]
        parts = zip(row, sides, strict=True)
        inner = "".join(f'<{tag} style="text-align:{s}">{html.escape(c)}</{tag}>' for c, s in parts)
        return f"<tr{rule}>{inner}</tr>"

    widths = [max(_width(row[at]) for row in [head, *body]) for at in range(len(head))]

    def text_row(row: list[str]) -> str:
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        parts = zip(row, gaps, right, strict=True)
        return "  ".join(gap + c if r else c + gap for c, gap, r in parts).rstrip()

    rows_html = "".join(html_row(row, "td") for row in body)
    escaped = [[_markdown(cell) for cell in row] for row in [head, *body]]
    escaped.insert(1, ["--:" if is_numeric else "---" for is_numeric in right])
    return Block(
        f'<div class="table"><table><thead>{html_row(head, "th")}</thead>'
        f"<tbody>{rows_html}</tbody></table></div>",
        "\n".join(f"| {' | '.join(row)} |" for row in escaped),
        "\n".join(text_row(row) for row in [head, *body]),
    )


def comment(make: Callable[[int | None], Block]) -> str:
    """Markdown that fits a pull request's comment. `make(most)` lists at most that many rows."""
    for most in (None, 400, 200, 100, 50, 20, 5):
        if len(text := make(most).markdown) <= COMMENT_LENGTH:
            return text
    return text[:COMMENT_LENGTH].rpartition("\n")[0] + "\n\nThe rest does not fit a comment."


def csv(frame: pd.DataFrame) -> str:
    """Unrounded. A spreadsheet would run text that starts like a formula, so that gets a `'`."""

    def guarded(value: object) -> object:
        if not isinstance(value, str):
            return value
        like_formula = value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{printable(value)}" if like_formula else printable(value)

    return str(frame.astype(object).map(guarded).to_csv(index=False, lineterminator="\n"))


def targets(*rows: tuple[str, float, str, float]) -> Block:
    """A table of (what, measured, "at least" or "at most", goal). NaN counts as not measured."""

    def outcome(measured: float, bound: str, goal: float) -> str:
        if math.isnan(measured):
            return "not measured"
        met = {"at least": measured >= goal, "at most": measured <= goal}[bound]
        return "met" if met else "MISSED"

    return table(
        {
            "target": what,
            "goal": f"{bound} {goal:g}",
            "measured": NOTHING if math.isnan(measured) else f"{measured:.4g}",
            "outcome": outcome(measured, bound, goal),
        }
        for what, measured, bound, goal in rows
    )
