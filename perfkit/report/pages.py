"""Executed notebooks as single HTML files that load nothing, and the index of those files."""

import html
import re
import urllib.parse
from pathlib import Path
from typing import Any

import nbformat
from nbconvert import HTMLExporter

TEMPLATES = Path(__file__).parent / "templates"


def render(notebook: Any, name: str) -> str:
    """The same notebook always gives the same bytes: no ids, counts or times reach the page."""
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
    return _page(title, body)


def index(folder: Path) -> str:
    """Links to every report under `folder`, with its title and where it was recorded."""
    items = []
    for path in sorted(folder.glob("*/*.html"), key=lambda path: (path.stem, path.parent.name)):
        text = path.read_text("utf-8", errors="replace")
        title = re.search(r"<title>(.*?)</title>", text, re.S)
        origin = re.search(r'<p class="note">Recorded on [^<]*</p>', text)
        link = urllib.parse.quote(f"{path.parent.name}/{path.name}")
        items.append(
            f'<li><a href="{link}">{html.escape(path.stem)}</a>: {title[1] if title else ""}'
            f"{origin[0] if origin else ''}</li>"
        )
    return _page(
        "perfkit reports", "<h1>perfkit reports</h1>\n<ul>\n" + "\n".join(items) + "\n</ul>"
    )


def _page(title: str, body: str) -> str:
    style = (TEMPLATES / "report.css").read_text("utf-8")
    return (
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{title}</title>\n<style>\n{style}</style>\n</head>\n"
        f"<body>\n<main>\n{body.strip()}\n</main>\n</body>\n</html>\n"
    )
