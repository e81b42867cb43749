from pathlib import Path

import pytest

from tests.cli.runner import BROKEN, CUT_CODE, doctor, write
from torchrules.diagnostics._settings import Settings, UsageError, load_settings

TABLE = f'# é\n[tool.torchrules]\nignore = ["{CUT_CODE}"]\nmax-steps = 2\nverify = true\n'
CUT = "torch.tensor(hidden.tolist())"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_however_the_file_was_saved(encoding, newline):
    Path("pyproject.toml").write_bytes(TABLE.replace("\n", newline).encode(encoding))
    assert load_settings(Path.cwd()) == Settings(frozenset([CUT_CODE]), verify=True, max_steps=2)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("ingore = []", "unknown key 'ingore'. Did you mean 'ignore'?"),
        ("max_steps = 3", "Did you mean 'max-steps'?"),
        (f"ignore = ['{CUT_CODE}s']", f"Did you mean '{CUT_CODE}'?"),
        (f"ignore = '{CUT_CODE}'", "a list of codes"),
        ("max-steps = true", "a whole number"),
        ("verify = 'yes'", "true or false"),
        ("trace = ['all']", "one of auto, all"),
        ("ignore = [", "not valid TOML"),
    ],
)
def test_mistakes_name_the_file_and_the_fix(line, complaint):
    write("pyproject.toml", f"[tool.torchrules]\n{line}\n")
    with pytest.raises(UsageError, match=r"pyproject\.toml") as raised:
        load_settings(Path.cwd())
    assert complaint in str(raised.value)


def test_the_nearest_table_above_the_script_is_used():
    write("project/pyproject.toml", TABLE)
    write("project/src/pyproject.toml", "[tool.other]")
    result, report = doctor(write("project/src/train.py", BROKEN))
    assert (result.status, report["findings"], report["backward_passes"]) == (0, [], 2)


def test_options_override_the_table():
    write("pyproject.toml", TABLE)
    assert doctor("--max-steps", "1", write("train.py", BROKEN))[1]["backward_passes"] == 1


def test_ignore_option():
    assert doctor("--ignore", f"no-backward,{CUT_CODE}", write("train.py", BROKEN))[0].status == 0


@pytest.mark.parametrize(
    ("line", "status"),
    [
        (f"{CUT}  # torchrules: ignore[{CUT_CODE}]", 0),
        (f"{CUT}  # noqa # torchrules:ignore[no-backward, {CUT_CODE}] on purpose", 0),
        (f"torch.tensor(hidden.tolist(\n))  # torchrules: ignore[{CUT_CODE}]", 0),
        (f"{CUT}  # torchrules: ignore[no-backward]", 1),
        (f"{CUT}; '# torchrules: ignore[{CUT_CODE}]'", 1),
        (f"{CUT}\n# torchrules: ignore[{CUT_CODE}]", 1),
    ],
)
def test_ignore_comment(line, status):
    assert doctor(write("train.py", BROKEN.replace(CUT, line)))[0].status == status


def test_a_misspelt_comment_is_pointed_out():
    _, report = doctor(write("train.py", BROKEN.replace(CUT, f"{CUT}  # torchrules: ignore[{CUT_CODE}s]")))
    assert f"Did you mean '{CUT_CODE}'?" in report["findings"][0]["evidence"][-1]
