"""The committed reports in Chromium: their links, their tooltips, and their fit to the screen."""

import re
import shutil
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from toys import ROOT

CHROMIUM = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), ""
)
REPORTS = sorted((ROOT / "reports").glob("*/*.html"))
INDEX = ROOT / "reports/index.html"
ABBREVIATIONS = {
    "PDL": "programmatic dependent launch",
    "TMA": "tensor memory accelerator",
    "GEMV": "matrix-vector product",
    "GEMM": "matrix product",
}
pytestmark = [
    pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed"),
    pytest.mark.xdist_group("browser"),
]


def name_of(path):
    return f"{path.parent.name}/{path.stem}"


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser):
    with browser.new_page(viewport={"width": 1280, "height": 900}) as page:
        yield page


@pytest.mark.parametrize("path", [INDEX, *REPORTS], ids=name_of)
def test_a_page_loads_nothing_links_well_and_fits(path, page):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]

    links = [urlsplit(url) for url in page.evaluate("[...document.links].map(a => a.href)")]
    linked = {Path(unquote(link.path)) for link in links}
    siblings = REPORTS if path == INDEX else [each for each in REPORTS if each.name == path.name]
    assert linked - {path} == {INDEX, *siblings} - {path}
    ids = page.evaluate("[...document.querySelectorAll('[id]')].map(each => each.id)")
    assert all(
        link.fragment in ids or unquote(link.fragment) in ids for link in links if link.fragment
    )

    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    for width in (1280, 420):
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize("path", REPORTS, ids=name_of)
def test_a_report_opens_with_its_answer_and_a_figure_whose_marks_answer(path, page):
    page.goto(path.as_uri())
    answer, figure = (page.locator(each).first for each in (".answer", "figure"))
    assert answer.bounding_box()["y"] < figure.bounding_box()["y"] < 400
    mark = figure.locator(".marks > *").last
    mark.hover()
    assert re.search(r"\d", page.locator(".marks > :hover > title").text_content())

    text = " ".join(page.inner_text("main").split())
    assert not re.search(r"\b(goal|met|missed|regressed|nan(?! for))\b|–×|for lack of data", text)
    for short, long in ABBREVIATIONS.items():
        assert short not in text or long in text[: text.index(short)].lower(), short


def test_the_switches_the_headers_and_the_dark_scheme(page):
    page.goto((ROOT / "reports/h200/nn_kernels.html").as_uri())
    code = page.locator(".code:visible")
    assert code.count() == 0
    page.get_by_label("Show the notebook's code").check()
    assert code.count() > 10

    table = page.locator(".table", has_text="largest error")
    table.evaluate("each => each.scrollTop = 300")
    assert table.evaluate("each => each.scrollTop") == 300
    assert table.locator("th").first.bounding_box()["y"] == pytest.approx(
        table.bounding_box()["y"], abs=2
    )

    page.set_viewport_size({"width": 420, "height": 900})
    drawing = page.locator("figure svg").first
    assert drawing.bounding_box()["width"] < 420
    page.get_by_label("Enlarge").first.check()
    assert drawing.bounding_box()["width"] > 800
    assert page.evaluate("document.documentElement.scrollWidth") <= 420

    def brightness(selector, part):
        colour = page.locator(selector).first.evaluate(f"each => getComputedStyle(each).{part}")
        return int(re.search(r"\d+", colour)[0])

    assert brightness("body", "backgroundColor") > 200 and brightness("figure svg", "color") < 60
    page.emulate_media(color_scheme="dark")
    assert brightness("body", "backgroundColor") < 60 and brightness("figure svg", "color") > 200
