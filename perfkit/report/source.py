"""Shows the source code that a run recorded for its variants."""

import html
import re
from collections.abc import Iterable, Iterator
from typing import Any

import pandas as pd
import pygments
from pygments.formatters import HtmlFormatter
from pygments.lexers import CudaLexer, PythonLexer
from pygments.token import Token

from perfkit.report.markup import Block, printable, say

# A block shows this many characters of code. After that, it only names what it has shown before.
REPEATED_UP_TO = 250_000
MOST_CHARACTERS = 400_000
COLOURED = (Token.Keyword, Token.String, Token.Number, Token.Comment, Token.Name.Decorator)
NOT_RECORDED = "This run holds no source for it."


def highlighted(text: str, is_python: bool = True, first_line: int | None = None) -> str:
    """HTML with spans only where the style sheet has a colour, which halves its size."""
    lexer = (PythonLexer if is_python else CudaLexer)(stripnl=False)

    def tokens() -> Iterator[tuple[Any, str]]:
        for kind, piece in lexer.get_tokens(printable(text.replace("\r\n", "\n"))):
            yield next((each for each in COLOURED if kind in each), Token.Text), piece

    numbered = "inline" if first_line else False
    return str(
        pygments.format(tokens(), HtmlFormatter(linenos=numbered, linenostart=first_line or 1))
    )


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
        return sum(blocks, Block()) if pieces else say(NOT_RECORDED, "note")

    def _piece(self, variant: str, piece: dict[str, Any]) -> Block:
        path, text = piece["path"], piece["text"]
        in_file = path and not path.endswith(".ipynb")
        place = f"{path}, line {piece['line']}" if in_file else path or "a notebook's cell"
        title = f"{piece['name']} in {place}"
        earlier = self._shown_under.get((path, text))
        if earlier and self._characters > REPEATED_UP_TO:
            return say(f"{title}: shown above, under {earlier}.", "note")
        if self._characters > MOST_CHARACTERS:
            return say(f"{title}: left out for its size. run.sources has it.", "note")
        self._shown_under.setdefault((path, text), variant)
        self._characters += len(text)
        is_python = "." not in piece["name"]  # Only a file of CUDA C++ is recorded under its name.
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
        return Block(
            f'<p class="note">{html.escape(printable(title))}</p>'
            + highlighted(text, is_python, int(piece["line"])),
            f"{say(title).markdown}\n\n{fence}{'python' if is_python else 'cuda'}\n{text}\n{fence}",
            printable(f"{title}\n{text}"),
        )
