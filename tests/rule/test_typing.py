"""A type checker sees `apply` with the signature of `forward`."""

from pathlib import Path

import pytest

PROGRAM = """
from torchrules import Rule, keep

class Scale(Rule):
    nondifferentiable = ("k",)

    @staticmethod
    def forward(x: float, k: int, *, mode: str = "a") -> float:
        return keep(x * k, k2=k)

    @staticmethod
    def partials(k: int) -> int:
        return k

reveal_type(Scale.apply)
Scale.apply(1.0, 2, mode=3)
"""


def test_mypy(tmp_path, monkeypatch):
    api = pytest.importorskip("mypy.api")
    monkeypatch.setenv("MYPYPATH", str(Path(__file__).parents[2]))
    (tmp_path / "program.py").write_text(PROGRAM)
    # Torch's own types play no part, and reading them takes a minute.
    flags = ["--config-file=", "--follow-imports=silent", "--no-site-packages", f"--cache-dir={tmp_path}"]
    lines = api.run([*flags, str(tmp_path / "program.py")])[0].replace("builtins.", "").splitlines()
    assert lines[0].endswith('"def (x: float, k: int, *, mode: str =) -> float"')
    assert 'Argument "mode" has incompatible type "int"' in lines[1]
    assert lines[2].startswith("Found 1 error")
