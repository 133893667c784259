"""Shows the source code that a run recorded for its variants."""

import html
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import pandas as pd
import pygments
from pygments.formatters import HtmlFormatter
from pygments.lexers import CudaLexer, PythonLexer
from pygments.token import Token

from perfkit.report.markup import Block, joined, printable, say, table
from perfkit.runs.data import RunData

# A block shows this many characters of code. After that, it only names what it has shown before.
REPEATED_UP_TO = 250_000
MAX_CHARACTERS = 400_000
COLOURED = (Token.Keyword, Token.String, Token.Number, Token.Comment, Token.Name.Decorator)
NOT_RECORDED = "This run holds no source for it."


def highlighted(text: str, is_python: bool = True, first_line: int | None = None) -> str:
    """HTML with spans only where the style sheet has a colour, which halves its size."""
    lexer = (PythonLexer if is_python else CudaLexer)(stripnl=False)

    def tokens() -> Iterator[tuple[Any, str]]:
        for kind, piece in lexer.get_tokens(printable(text.replace("\r\n", "\n"))):
            yield next((each for each in COLOURED if kind in each), Token.Text), piece

    numbered = "inline" if first_line else False
    markup = pygments.format(tokens(), HtmlFormatter(linenos=numbered, linenostart=first_line or 1))
    # The spaces part a number from its line in JupyterLab too, which lacks the style sheet.
    return re.sub(r'(<span class="linenos">[^<]*)', r"\1  ", markup)


class Listings:
    """Gives the code of one variant after another, within one limit on the size of all."""

    def __init__(self, sources: pd.DataFrame) -> None:
        self._sources = sources
        self._shown_under: dict[tuple[str, str], str] = {}
        self._characters = 0

    def of(self, variant: str, problems: Iterable[str]) -> Block:
        sources = self._sources
        own = sources[(sources["variant"] == variant) & sources["problem"].isin(list(problems))]
        pieces = own.drop_duplicates(["path", "text"]).to_dict("records")
        blocks = (self._piece(variant, piece) for piece in pieces)
        return joined(blocks) if pieces else say(NOT_RECORDED, "note")

    def _piece(self, variant: str, piece: dict[str, Any]) -> Block:
        path, text = piece["path"], piece["text"]
        in_file = path and not path.endswith(".ipynb")
        place = f"{path}, line {piece['line']}" if in_file else path or "a notebook's cell"
        title = f"{piece['name']} in {place}"
        earlier = self._shown_under.get((path, text))
        if earlier and self._characters > REPEATED_UP_TO:
            return say(f"{title}: shown above, under {earlier}.", "note")
        if self._characters > MAX_CHARACTERS:
            return say(f"{title}: left out for its size. run.sources has it.", "note")
        self._shown_under.setdefault((path, text), variant)
        self._characters += len(text)
        is_python = "." not in piece["name"]  # Only a file of CUDA C++ is recorded under its name.
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
        return Block(
            f'<p class="note">{_escaped(title)}</p>'
            + highlighted(text, is_python, int(piece["line"])),
            f"{say(title).markdown}\n\n{fence}{'python' if is_python else 'cuda'}\n{text}\n{fence}",
            printable(f"{title}\n{text}"),
        )


def under_variants(run: RunData) -> Block:
    """A table of the variants' docstrings. In HTML, each has its source folded under it."""
    listings = Listings(run.sources)
    markup = ""
    rows = []
    groups = _described(run)
    for group, variants in groups.items():
        if len(groups) > 1:
            markup += f"<p><strong>{_escaped(group)}</strong></p>"
        for (name, label, about), problems in variants.items():
            rows.append({"problem": group, "variant": label, "idea": about})
            title = f"<strong>{_escaped(label)}</strong> {_escaped(about)}"
            code = listings.of(name, problems).html
            markup += f"<details><summary>{title}</summary>{code}</details>"
    return replace(table(rows, group=1), html=markup)


def _described(run: RunData) -> dict[str, dict[tuple[str, str, str], list[str]]]:
    """The variants' names, labels and ideas, grouped by the problems that share them."""
    owners: dict[tuple[str, str, str], dict[str, None]] = {}
    for entry in run.entries:
        for name, each in entry.variants.items():
            if entry.screening and name not in entry.gates:
                continue
            notes = ["baseline"] if name == entry.baseline else []
            if each["role"] != "kernel":
                notes.append(each["role"])
            if each["prepared"]:
                notes.append("with untimed preparation")
            label = f"{name} ({', '.join(notes)})" if notes else name
            owners.setdefault((name, label, each["about"]), {})[entry.problem] = None
    everyone = run.frame["problem"].nunique()
    groups: dict[str, dict[tuple[str, str, str], list[str]]] = {}
    for key, users in sorted(owners.items(), key=lambda item: len(item[1]) == everyone):
        group = "every problem" if 1 < len(users) == everyone else ", ".join(users)
        groups.setdefault(group, {})[key] = list(users)
    return groups


def _escaped(text: str) -> str:
    return html.escape(printable(text))
