"""Work that must not be repeated as a run grows. It is counted, since a clock would be flaky."""

from unittest import mock

import pytest
from toys import made_up

from perfkit.report import markup, verdicts
from perfkit.report.run import Run


class Watched(dict):
    walks = 0

    def __iter__(self):
        self.walks += 1
        return super().__iter__()


def test_the_samples_of_all_variants_are_not_walked_for_each_row():
    run = Run(made_up({1: {f"v{at}": 5 + at for at in range(20)}}).records)
    (entry,) = run.entries
    entry.samples = Watched(entry.samples)
    assert len(run.frame) == 20
    assert entry.samples.walks <= 1


@pytest.mark.parametrize(
    ("name", "owner", "step"), [("v{}", verdicts, "verdict"), ("v(size={})", Run, "best")]
)
def test_a_comment_that_is_too_long_ranks_the_variants_once(monkeypatch, name, owner, step):
    run = made_up({1: {name.format(at): 5 + at for at in range(25)}})
    monkeypatch.setattr(markup, "COMMENT_LENGTH", 100)
    with mock.patch.object(owner, step, autospec=True, side_effect=getattr(owner, step)) as counted:
        assert run.markdown().endswith("The rest does not fit a comment.")
    assert counted.call_count == 1
