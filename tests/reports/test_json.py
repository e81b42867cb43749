import json
from dataclasses import fields
from importlib.resources import files
from typing import get_args

import jsonschema
import pytest
import torch

import torchrules
from tests.reports import samples
from torchrules.diagnostics import _model
from torchrules.diagnostics._report import render

SCHEMA = json.loads(files("torchrules.diagnostics._report").joinpath("schema.json").read_text())


def real_report():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with torchrules.doctor() as report:
        model[1](torch.tensor(model[0](torch.ones(2)).tolist())).backward()
        optimizer.step()
    assert report.findings
    return report


@pytest.mark.parametrize("make", [_model.Report, samples.transformer, samples.awkward, real_report])
def test_reports_are_valid(make):
    jsonschema.validate(json.loads(render(make(), "json")), SCHEMA)


def test_the_schema_refuses_a_wrong_report():
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(
            json.loads(render(samples.report(samples.finding(severity="bad")), "json")), SCHEMA
        )


def test_the_schema_describes_every_attribute():
    described = [list(part["properties"]) for part in (SCHEMA, *SCHEMA["$defs"].values())]
    records = [[field.name for field in fields(record)] for record in _model._Record.__subclasses__()]
    assert sorted(described) == sorted(records)
    assert SCHEMA["$defs"]["finding"]["properties"]["symptom"]["enum"] == list(get_args(_model.Symptom))
