"""From running code to its place in the source."""

import ast
import sys
import types

import pytest

from torchrules.diagnostics._analysis import syntax
from torchrules.diagnostics._record.sites import site_of


@pytest.mark.skipif(sys.version_info < (3, 11), reason="code has no columns")
def test_one_of_several_statements_on_a_line_is_found_without_its_expression(tmp_path, monkeypatch):
    monkeypatch.setattr(syntax._Source, "executing", lambda frame: types.SimpleNamespace(node=None))
    sites, script = [], tmp_path / "script.py"
    script.write_text("; ".join(f"note({number})" for number in range(8)))
    exec(
        compile(script.read_text(), script, "exec"),
        {"note": lambda _: sites.append(site_of(sys._getframe(1)))},
    )
    assert [ast.unparse(syntax.expression_at(site)) for site in sites] == [f"note({n})" for n in range(8)]
