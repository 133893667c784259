"""Renders pages from the Jinja templates in `templates/`."""

import base64
import functools
import html
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2

from perfkit.report.markup import HIGHLIGHTS_TYPE, Highlights, say

if TYPE_CHECKING:
    from nbformat import NotebookNode

TEMPLATES = Path(__file__).parent / "templates"
GENERATOR = '<meta name="generator" content="perfkit">'


@dataclass(frozen=True)
class Report:
    """A notebook's page, with what the index shows of it."""

    html: str
    title: str
    headline: str
    figure_alt: str
    figure_png: bytes


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=jinja2.select_autoescape(["html.j2"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["markdown"] = lambda text: say(text).markdown
    return environment


def page(template: str, **values: object) -> str:
    return _environment().get_template(template).render(generator=GENERATOR, **values)


def is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return GENERATOR.encode() in file.read(400)


def render(notebook: "NotebookNode", name: str) -> Report:
    """The same notebook always gives the same bytes: no ids, counts or times reach the page."""
    import nbformat
    from nbconvert import HTMLExporter

    exporter = HTMLExporter(
        template_name="base",
        template_file="cells.html.j2",
        extra_template_paths=[str(TEMPLATES)],
        anchor_link_text="#",
    )
    # A tutorial reaches its answer last, so cells tagged `answer` move up to follow the question.
    question, *others = notebook.cells or [nbformat.v4.new_markdown_cell()]
    others.sort(key=lambda cell: "answer" not in cell.metadata.get("tags", ()))
    notebook.cells = [question, *others]
    body = exporter.from_notebook_node(notebook)[0].strip()
    heading = re.search(r"<h1[^>]*>(.*?)(?:<a class=\"anchor-link\".*?)?</h1>", body, re.S)
    title = _text(heading[1]) if heading else name
    split = heading.end() if heading else 0
    sections = re.findall(r'<h2 id="([^"]*)">(.*?)<a class="anchor-link"', body, re.S)
    found = _highlights(notebook)
    return Report(
        html=page(
            "report.html.j2",
            title=title,
            opening=body[:split],
            sections=[(html.unescape(anchor), _text(text)) for anchor, text in sections],
            rest=body[split:],
        ),
        title=title,
        headline=found.get("answer") or found.get("verdict", ""),
        figure_alt=found.get("figure_alt", ""),
        figure_png=base64.b64decode(found.get("figure_png", "")),
    )


def _text(markup: str) -> str:
    return html.unescape(re.sub(r"<[^>]*>", "", markup))


def _highlights(notebook: "NotebookNode") -> Highlights:
    """The first highlight of each kind among the notebook's outputs."""
    found: Highlights = {}
    for cell in notebook.cells:
        for data in (output.get("data", {}) for output in cell.get("outputs", ())):
            if HIGHLIGHTS_TYPE in data:
                found = data[HIGHLIGHTS_TYPE] | found
            elif "image/png" in data:
                found = Highlights(figure_alt="A figure", figure_png=data["image/png"]) | found
    return found
