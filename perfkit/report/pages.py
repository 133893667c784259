"""Renders pages from the Jinja templates in `templates/`."""

import base64
import functools
import html
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2

from perfkit.report import source
from perfkit.report.markup import HIGHLIGHTS_TYPE, Highlights, say

if TYPE_CHECKING:
    from nbformat import NotebookNode

TEMPLATES = Path(__file__).parent / "templates"
GENERATOR = '<meta name="generator" content="perfkit">'
NAVIGATION = re.compile(r'<nav aria-label="Reports">.*?</nav>')
WARNING = re.compile(r'<p class="warning">.*?</p>')


@dataclass(frozen=True)
class Report:
    """A notebook's page, with what the index shows of it. `figure` is a picture file's bytes."""

    html: str
    title: str
    headline: str
    figure_alt: str
    figure: bytes
    figure_suffix: str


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


def with_links(report: str, others: Sequence[object]) -> str:
    """A report's page, with links to the listings of its study on other cards."""
    return NAVIGATION.sub(lambda _: _navigation(others), report, count=1)


def _navigation(others: Sequence[object]) -> str:
    return page("navigation.html.j2", others=others).strip()


def render(notebook: "NotebookNode", name: str, folder: Path = Path()) -> Report:
    """The same notebook always gives the same bytes: no ids, counts or times reach the page.

    `folder` is where the pictures of its Markdown cells are looked for.
    """
    import nbformat
    from nbconvert import HTMLExporter

    from perfkit.report import markdown_cells

    exporter = HTMLExporter(
        template_name="base",
        template_file="cells.html.j2",
        extra_template_paths=[str(TEMPLATES)],
        filters={
            "prose": lambda text, attached=None: markdown_cells.render(text, folder, attached),
            "python": source.highlighted,
        },
    )
    # A tutorial reaches its answer last, so cells tagged `answer` move up to follow the question.
    question, *others = notebook.cells or [nbformat.v4.new_markdown_cell()]
    others.sort(key=lambda cell: "answer" not in cell.metadata.get("tags", ()))
    notebook.cells = [question, *others]
    body = _without_repeated_warnings(exporter.from_notebook_node(notebook)[0].strip())
    heading = re.search(r"<h1[^>]*>(.*?)(?:<a class=\"anchor-link\".*?)?</h1>", body, re.S)
    title = _text(heading[1]) if heading else name
    opening, first_section, rest = body.partition('<h2 id="')
    sections = re.findall(r'<h2 id="([^"]*)">(.*?)<a class="anchor-link"', body, re.S)
    found = _highlights(notebook)
    drawing = found.get("figure_svg", "").encode()
    return Report(
        html=page(
            "report.html.j2",
            title=title,
            navigation=_navigation([]),
            opening=opening,
            sections=[(html.unescape(anchor), _text(text)) for anchor, text in sections],
            rest=first_section + rest,
        ),
        title=title,
        headline=found.get("answer") or found.get("verdict", ""),
        figure_alt=found.get("figure_alt", ""),
        figure=drawing or base64.b64decode(found.get("figure_png", "")),
        figure_suffix=".svg" if drawing else ".png",
    )


def _without_repeated_warnings(body: str) -> str:
    """A warning that has led the report is not said again among the others."""
    firsts: dict[str, int] = {}

    def if_first(warning: re.Match[str]) -> str:
        is_first = firsts.setdefault(warning[0], warning.start()) == warning.start()
        return warning[0] if is_first else ""

    return WARNING.sub(if_first, body)


def _text(markup: str) -> str:
    return html.unescape(re.sub(r"<[^>]*>", "", markup))


def _highlights(notebook: "NotebookNode") -> Highlights:
    """The first highlight of each kind among the notebook's outputs."""
    found: Highlights = {}
    for cell in notebook.cells:
        for data in (output.get("data", {}) for output in cell.get("outputs", ())):
            if HIGHLIGHTS_TYPE in data:
                found = data[HIGHLIGHTS_TYPE] | found
            elif "image/png" in data and "figure_alt" not in found:
                found["figure_alt"] = "A figure"
                found["figure_png"] = data["image/png"]
                found["figure_svg"] = ""
    return found
