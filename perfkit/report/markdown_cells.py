"""Renders a notebook's Markdown so that it loads nothing: pictures embedded, and formulas drawn."""

import base64
import html
import mimetypes
import re
import threading
import urllib.parse
from collections.abc import Mapping
from pathlib import Path

from matplotlib.font_manager import FontProperties
from matplotlib.path import Path as Outline
from matplotlib.textpath import TextPath
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath

SOURCE = re.compile(r"""<img\b[^>]*?\ssrc=(?:"([^"]*)"|'([^']*)'|([^\s>]+))[^>]*>""", re.I)
# matplotlib knows these commands only by another name, or has no need of them.
SYNONYMS = {"le": r"\leq", "ge": r"\geq", "ne": r"\neq", "tfrac": r"\frac", "displaystyle": ""}
SYNONYMS |= {"lvert": "|", "rvert": "|", "lVert": r"\|", "rVert": r"\|", "texttt": r"\mathtt"}
LINES = re.compile(r"\\(?:begin|end)\{(?:equation|align|aligned|gather|split)\*?\}|(?<!\\)&")
PATH_LETTERS = {Outline.MOVETO: "M", Outline.LINETO: "L", Outline.CURVE3: "Q", Outline.CURVE4: "C"}
EM = 100
# Reports are rendered side by side, and matplotlib has one parser of formulas.
PARSER = threading.Lock()


def render(text: str, folder: Path, attachments: Mapping[str, dict[str, str]] | None = None) -> str:
    """Pictures are looked for from `folder`."""
    renderer = _Renderer(escape=False, anchor_link_text="#", attachments=dict(attachments or {}))
    markup = MarkdownWithMath(renderer=renderer).render(text)
    return SOURCE.sub(lambda tag: _embedded(tag, folder), markup)


def _embedded(tag: re.Match[str], folder: Path) -> str:
    """A picture from the web becomes a link, and one that is not there becomes a warning."""
    group = tag.lastindex or 1
    address = html.unescape(tag[group])
    if address.startswith("data:"):
        return tag[0]
    shown = html.escape(urllib.parse.unquote(address))
    if re.match(r"(https?:)?//", address):
        return f'<a href="{html.escape(address)}">A picture on the web: {shown}</a>'
    path = folder / urllib.parse.unquote(urllib.parse.urlsplit(address).path)
    kind = mimetypes.guess_type(path)[0] or ""
    if not (kind.startswith("image/") and path.is_file()):
        return f'<span class="warning">Warning: there is no picture {shown}.</span>'
    data = f"data:{kind};base64,{base64.b64encode(path.read_bytes()).decode()}"
    return (
        tag.string[tag.start() : tag.start(group)] + data + tag.string[tag.end(group) : tag.end()]
    )


class _Renderer(IPythonRenderer):
    """Draws formulas, where nbconvert would leave them to a script."""

    def inline_math(self, body: str) -> str:
        return _formula(body)

    def block_math(self, body: str) -> str:
        lines = re.split(r"\\\\", LINES.sub("", body))
        if any(r"\begin" in line or line.count("{") != line.count("}") for line in lines):
            lines = [body]
        return "".join(f'<span class="formula">{_formula(x)}</span>' for x in lines if x.strip())

    def latex_environment(self, name: str, body: str) -> str:
        return self.block_math(rf"\begin{{{name}}}{body}\end{{{name}}}")


def _formula(tex: str) -> str:
    """An outline in the colour and size of the text, or the TeX if matplotlib cannot read it."""
    plain = re.sub(r"\\([a-zA-Z]+)", lambda found: SYNONYMS.get(found[1], found[0]), tex)
    font = FontProperties(math_fontfamily="stix")
    try:
        with PARSER:
            outline = TextPath((0, 0), f"${' '.join(plain.split())}$", size=EM, prop=font)
        left, bottom, width, height = outline.get_extents().padded(2).bounds
    except (ValueError, AttributeError):
        return f"<code>{html.escape(tex)}</code>"
    steps = (
        PATH_LETTERS[code] + " ".join(f"{value:.1f}" for value in points)
        for points, code in outline.iter_segments()
        if code in PATH_LETTERS
    )
    size = f"width:{width / 90:.2f}em;height:{height / 90:.2f}em;vertical-align:{bottom / 90:.2f}em"
    return (
        f'<svg role="img" aria-label="{html.escape(tex.strip())}" style="{size}" '
        f'viewBox="{left:.1f} {-bottom - height:.1f} {width:.1f} {height:.1f}">'
        f'<path fill="currentColor" transform="scale(1,-1)" d="{"".join(steps)}"/></svg>'
    )
