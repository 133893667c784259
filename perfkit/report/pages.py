"""Executed notebooks as single HTML files that load nothing."""

import html
import re
from pathlib import Path
from typing import Any

TEMPLATES = Path(__file__).parent / "templates"
GENERATOR = '<meta name="generator" content="perfkit">'


def render(notebook: Any, name: str) -> str:
    """The same notebook always gives the same bytes: no ids, counts or times reach the page."""
    import nbformat
    from nbconvert import HTMLExporter

    exporter = HTMLExporter(
        template_name="base",
        template_file="report.html.j2",
        extra_template_paths=[str(TEMPLATES)],
        anchor_link_text="#",
    )
    # A tutorial reaches its answer last. Cells tagged `answer` move up to follow the question.
    question, *rest = notebook.cells or [nbformat.v4.new_markdown_cell()]
    rest.sort(key=lambda cell: "answer" not in cell.metadata.get("tags", ()))
    notebook.cells = [question, *rest]
    body, _ = exporter.from_notebook_node(notebook)
    heading = re.search(r"<h1[^>]*>(.*?)(?:<a class=\"anchor-link\"|</h1>)", body, re.S)
    title = re.sub(r"<[^>]*>", "", heading[1]) if heading else html.escape(name)
    return page(
        title,
        body.replace("</h1>", "</h1>\n" + _contents(body), 1)
        if heading
        else _contents(body) + body,
    )


def _contents(body: str) -> str:
    sections = re.findall(r'<h2 id="([^"]*)">(.*?)<a class="anchor-link"', body, re.S)
    links = (
        f'<li><a href="#{mark}">{re.sub(r"<[^>]*>", "", text)}</a></li>' for mark, text in sections
    )
    return f'<nav aria-label="Contents"><ul>{"".join(links)}</ul></nav>' if sections else ""


def is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return GENERATOR.encode() in file.read(400)


def page(title: str, body: str) -> str:
    style = (TEMPLATES / "report.css").read_text("utf-8")
    return (
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"{GENERATOR}\n<title>{title}</title>\n<style>\n{style}</style>\n</head>\n"
        f"<body>\n<main>\n{body.strip()}\n</main>\n</body>\n</html>\n"
    )
