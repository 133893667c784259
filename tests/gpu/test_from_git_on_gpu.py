"""The CI page's test, which judges a time to 3% and so needs the card to itself."""

import pytest
from test_from_git import SOFTMAX, the_page_s_test

pytestmark = [pytest.mark.gpu, pytest.mark.alone]

SLOWER = "def softmax(x):\n    return x.softmax(-1).clone().clone().clone()\n"


def test_the_page_s_test_passes_an_unchanged_function(tmp_path):
    printed = the_page_s_test(tmp_path, SOFTMAX).stdout
    assert "1 passed" in printed, printed


def test_the_page_s_test_fails_a_slower_function(tmp_path):
    printed = the_page_s_test(tmp_path, SLOWER).stdout
    assert "1 failed" in printed and "times as fast as 'softmax@origin/main'" in printed, printed
