import json
from dataclasses import fields
from typing import get_args

import jsonschema
import pytest

from tests.reports import samples
from torchrules.diagnostics import _model
from torchrules.diagnostics._report import render

SCHEMA = samples.JSON_SCHEMA


@pytest.mark.parametrize(
    "make", [_model.Report, samples.transformer, samples.awkward, samples.real, samples.with_terms]
)
def test_reports_are_valid(make):
    jsonschema.validate(json.loads(render(make(), "json")), SCHEMA)


def test_the_schema_refuses_a_wrong_report():
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(
            json.loads(render(samples.report(samples.finding(severity="bad")), "json")), SCHEMA
        )


def test_the_schema_describes_every_attribute():
    described = [list(part["properties"]) for part in (SCHEMA, *SCHEMA["$defs"].values())]
    records = [[field.name for field in fields(record)] for record in _model._Keyed.__subclasses__()]
    assert sorted(described) == sorted(records)
    assert SCHEMA["$defs"]["finding"]["properties"]["symptom"]["enum"] == list(get_args(_model.Symptom))
