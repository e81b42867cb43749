"""What users stored with version 0.1.0 still opens. Never write these files again: add new ones."""

import json
import pickle
from pathlib import Path

import jsonschema
import pytest
import torch

import torchrules
from tests.released.stored import Line
from tests.reports.samples import JSON_SCHEMA
from torchrules._structures.tree import leaf_paths, rebuild


def stored(name):
    return Path(__file__).with_name(name).read_bytes()


def test_a_version_1_report_is_valid():
    jsonschema.validate(json.loads(stored("report-1.json")), JSON_SCHEMA)


def test_a_report_still_has_every_key_of_version_1():
    with torchrules.doctor() as report:
        pass
    old, new = json.loads(stored("report-1.json")), json.loads(report.render("json"))
    assert old["version"] == new["version"]
    assert old.keys() <= new.keys() and old["findings"][0].keys() <= new["findings"][0].keys()


def test_pickled_modules_keep_their_rules():
    modules = pickle.loads(stored("modules.pickle"))
    assert [torch.func.grad(module)(torch.tensor(2.0)) for module in modules] == [3, -1]


def test_the_layout_in_an_exported_program_rebuilds_its_structure():
    layout = pickle.loads(stored("layout.pickle"))
    assert leaf_paths(layout) == ["s['line'].slope", "s['layer'].weight"]
    built = rebuild(layout, [torch.tensor(2.0), torch.tensor([[5.0]])])
    assert type(built["line"]) is Line and built["line"].label == "a"
    assert built["line"].own(3) == 6 and built["pair"] == (2, 2) and built["layer"](torch.ones(1)) == 5


@pytest.mark.parametrize(
    ("name", "value", "slope"),
    [("structure", [1.5, 6], [12, 24]), ("function", [1, 2], [5, 5]), ("override", [1, 2], [-3, -3])],
)
def test_an_exported_program_keeps_its_rules(name, value, slope):
    model = torch.export.load(Path(__file__).with_name(f"{name}.pt2")).module()
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    out = model(x)
    assert (out.tolist(), torch.autograd.grad(out.sum(), x)[0].tolist()) == (value, slope)
