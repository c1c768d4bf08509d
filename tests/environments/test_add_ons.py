"""Packages that are installed beside a managed environment."""

import sys
from pathlib import Path

from difftest.case import Setup
from difftest.environments import add_ons, catalogue, find


def test_an_add_on_joins_an_installed_environment_and_a_missing_one_is_only_reported(index, monkeypatch):
    setup, said = Setup(name="gadget", engine="gadget", version="1.0"), []
    monkeypatch.setitem(catalogue.ADD_ONS, "gadget", ("decoder==2.0", "gadget==9.0"))
    python = find(setup, consent=lambda _: True, progress=said.append).python
    assert add_ons.folders("gadget", python) == []
    assert [line for line in said if line.endswith("Cases that need decoder==2.0 will say so.")]
    index.publish("decoder", "2.0")
    add_ons.install("gadget", python, said.append)
    (folder,) = add_ons.folders("gadget", python)
    assert [path.name for path in folder.glob("*.dist-info")] == ["decoder-2.0.dist-info"]
    assert not list(python.parents[1].rglob("decoder*"))
    assert add_ons.folders("gadget", Path(sys.executable)) == []
