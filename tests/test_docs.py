import re

import pytest
from toys import ROOT

import perfkit as pk

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_examples_run():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/your-kernel.md").read_text(), re.S)
    scope = {}
    for block in blocks:
        exec(block, scope)
        assert set(scope["run"].frame["status"]) - {"skipped"} == {"ok"}
    assert len(blocks) == 3


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(
        r"\]\((?!http)([^)#]+)", re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    )
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_a_file_of_format_1_opens_whole():
    run = pk.load(ROOT / "tests/formats/1.jsonl")
    assert run.complete and run.card == "NVIDIA H200"
    assert run.frame["status"].tolist() == ["failed", "ok", "ok", "ok", "ok"]
    assert run.frame["verdict"].tolist()[1:] == ["baseline", "improved"] * 2
    assert len(run.samples) == 160 and run.roofs.loc["dram_read", "value"] > 4000
