from types import SimpleNamespace

import pytest

from perfkit.device import utility_kernels
from perfkit.lang import Launch, launchers
from perfkit.lang.launchers import bind_copies


@pytest.fixture
def cells(monkeypatch):
    """A bound launch gives the arguments that the driver would get."""
    monkeypatch.setattr(
        Launch, "bind_cells", lambda self, rows, _: [(self.grid, row) for row in rows.tolist()]
    )
    monkeypatch.setattr(launchers, "in_sequence", list)


@pytest.mark.parametrize(
    ("address", "grid", "plans"),
    [
        (lambda copy: 2**40 + 512 * copy, lambda copy: 1, 3),
        (lambda copy: 512 * copy**2, lambda copy: 1, 3 + 9),
        (lambda copy: 512 * copy, lambda copy: 1 + copy, 3 + 9),
    ],
)
def test_each_copy_gets_the_arguments_of_its_own_plan(cells, address, grid, plans):
    asked = []

    def plan(copy):
        asked.append(copy)
        out = SimpleNamespace(address=address(copy))
        return [utility_kernels.multiply_add().over(grid(copy), out, -1.5, address(copy))]

    bound = bind_copies(plan, 9, 0)
    assert len(asked) == plans
    assert bound == [[(each.grid, each.cells()) for each in plan(copy)] for copy in range(9)]
