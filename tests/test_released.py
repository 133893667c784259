"""Programs that were written against a release keep working.

released/ has a file for each release, with the names that its docs and notebooks use.
"""

import importlib
import json
import pickle

import pytest
from released.signatures import describe, find, incompatibility
from toys import ROOT

import perfkit as pk
from perfkit import aliases, cli
from perfkit.lang import Kernel

RELEASES = sorted((ROOT / "tests/released").glob("*.json"))


@pytest.mark.parametrize("path", RELEASES, ids=lambda path: path.stem)
def test_every_released_name_takes_what_it_took(path):
    names = json.loads(path.read_text())["names"]
    found = {name: incompatibility(names[name], describe(find(name))) for name in names}
    assert {name: reason for name, reason in found.items() if reason} == {}


@pytest.mark.parametrize("path", RELEASES, ids=lambda path: path.stem)
def test_every_released_flag_exists(path, capsys):
    for command, flags in json.loads(path.read_text())["flags"].items():
        with pytest.raises(SystemExit):
            cli.main([command, "--help"])
        words = capsys.readouterr().out.replace(",", " ").split()
        assert set(flags) <= set(words)


@pytest.mark.parametrize(
    ("present", "compatible"),
    [
        (lambda a, b=1, new=0, *, c=2: 0, True),
        (lambda a=0, b=1, c=2: 0, True),
        (lambda b, a=1, *, c=2: 0, False),
        (lambda a, b=5, *, c=2: 0, False),
        (lambda a, b=1: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b=1, *, c=2, new: 0, False),
        (3, False),
    ],
)
def test_what_counts_as_compatible(present, compatible):
    released = describe(lambda a, b=1, *, c=2: 0)
    assert (incompatibility(released, describe(present)) is None) == compatible


@pytest.mark.parametrize("former", aliases.table())
def test_a_former_path_gives_the_present_objects(former):
    module = importlib.import_module(f"perfkit.{former}")
    renames = dict(aliases.table()[former])
    present = {}
    for home in reversed(renames.pop("now")):
        present |= vars(importlib.import_module(f"perfkit.{home}"))
    assert all(getattr(module, old) is present[new] for old, new in renames.items())
    assert renames or set(vars(module)) >= {name for name in present if name[0] != "_"}
    assert not list((ROOT / "perfkit").glob(former.replace(".", "/") + ".py"))


def test_a_pickle_that_names_a_former_path_opens():
    assert pickle.loads(b"cperfkit.harness.variant\nVariant\n.") is pk.Variant


def test_a_kernel_takes_the_released_names_of_its_settings():
    def kernel() -> None:
        pass

    former = Kernel(kernel, 64, since=90, only=True, resident=2)
    assert (former.min_arch, former.arch_specific, former.bounds) == (90, True, (64, 2))
