import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.runner import BROKEN, CUT_CODE, CUT_LINE, HEALTHY, ROOT, doctor, python, torchrules, write
from torchrules._cli import main
from torchrules.diagnostics._findings import CODES


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "required"),
        (["doctor"], "name a script"),
        (["doctor", "-m"], "name a script"),
        (["doctor", "missing.py"], "'missing.py': no such file"),
        (["doctor", "."], "no __main__.py"),
        (["doctor", "-m", "json.missing"], "no module named 'json.missing'"),
        (["doctor", "--frmat", "json", "train.py"], "'--frmat'. Did you mean '--format'?"),
        (["train.py"], "`torchrules doctor train.py`"),
        (["doctor", "python3", "train.py"], "name the script alone"),
        (["doctor", "--output", "train.py", "-m", "json.tool"], "is Python source"),
        (["doctor", "--format", "xml", "train.py"], "xml"),
        (["doctor", "--max-steps", "0", "train.py"], "at least 1"),
        (["doctor", "--ignore", CUT_CODE[:-1], "train.py"], f"Did you mean '{CUT_CODE}'?"),
        (["doctor", "--output", "no/folder/report.json", "train.py"], "cannot write"),
        (["doctor", "--output", ".", "train.py"], "it is a folder"),
        (["doctor", "--output", "train.py", "train.py"], "overwrite the script"),
        (["explain", CUT_CODE[1:]], f"Did you mean '{CUT_CODE}'?"),
    ],
)
def test_wrong_usage_gets_one_line_and_runs_nothing(arguments, complaint, capsys):
    write("train.py", "raise SystemExit('it ran')")
    assert main(arguments) == 2
    out, err = capsys.readouterr()
    assert out == "" and err.count("\n") == 1 and complaint in err
    assert [path.name for path in Path().iterdir()] == ["train.py"]


@pytest.mark.parametrize("arguments", [["--help"], ["doctor", "--help"], ["explain", CUT_CODE]])
def test_help_does_not_import_torch(arguments):
    result = python("-X", "importtime", "-m", "torchrules", *arguments)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.status == 0 and "torchrules._cli" in imported and "torch" not in imported


def test_explain_into_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "torchrules", "explain", CUT_CODE]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, cwd=ROOT)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_explain_covers_every_code(capsys):
    assert main(["explain"]) == 0
    listing = capsys.readouterr().out
    for code, cause in CODES.items():
        assert code in listing
        assert main(["explain", code]) == 0
        assert cause.explanation.strip() in capsys.readouterr().out


@pytest.mark.parametrize(
    ("script", "status", "script_exit"),
    [
        (HEALTHY, 0, 0),
        (HEALTHY + "raise SystemExit(0)", 0, 0),
        (BROKEN, 1, 0),
        (BROKEN + "1 / 0", 1, 1),
        (HEALTHY + "1 / 0", 3, 1),
        (HEALTHY + "raise SystemExit(7)", 3, 7),
        ("1 / 0", 3, 1),
        ("print('nothing differentiated')", 1, 0),
    ],
    ids=["clean", "exit-0", "finding", "finding-crash", "crash", "exit-7", "early-crash", "no-backward"],
)
def test_exit_status(script, status, script_exit):
    result, report = doctor(write("train.py", script))
    assert (result.status, report["script_exit"]) == (status, script_exit)


def test_a_fault_in_the_doctor_leaves_the_script_alone():
    sabotage = """
        from torchrules.diagnostics._session import Session
        Session.stop = lambda *_: [][0]
        print("finished")
    """
    result, report = doctor(write("train.py", HEALTHY, sabotage))
    assert (result.status, result.stdout, report["script_exit"]) == (4, "finished\n", 0)
    assert "IndexError" in report["failure"]


def test_the_report_goes_to_stderr_after_the_scripts_output():
    result = torchrules("doctor", write("train.py", BROKEN, "print('trained')"))
    assert result.stdout == "trained\n"
    assert f"error[{CUT_CODE}]" in result.stderr and f"--> train.py:{CUT_LINE}" in result.stderr
    assert result.stderr.endswith("torchrules: 1 error in 3 backward passes\n")
    assert "\x1b" not in result.stderr


def test_an_output_that_became_unwritable_is_shown_instead():
    script = write("train.py", BROKEN, "import os; os.mkdir('report.json')")
    result = torchrules("doctor", "--output", "report.json", script)
    assert result.status == 4 and f"error[{CUT_CODE}]" in result.stderr


def test_a_notebook_is_pointed_to_the_magic(capsys):
    assert main(["doctor", write("train.ipynb", "{}")]) == 2
    assert "%%doctor" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("output", "stream"),
    [("-", "stdout"), ("/dev/stdout", "stdout"), ("/dev/fd/1", "stdout"), ("/dev/stderr", "stderr")],
)
def test_a_report_sent_to_a_redirected_stream_follows_what_is_there(output, stream):
    script = write("train.py", BROKEN, f"import sys; print('trained', file=sys.{stream})")
    result = torchrules("doctor", "--format", "json", "--output", output, script)
    first, _, report = getattr(result, stream).partition("\n")
    assert (result.status, first, json.loads(report)["backward_passes"]) == (1, "trained", 3)
    assert not Path("-").exists()


def test_a_private_report_stays_private():
    Path("report.json").touch(mode=0o600)
    assert doctor(write("train.py", HEALTHY))[1]["backward_passes"] == 3
    assert Path("report.json").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("code", ["", " "])
def test_explain_refuses_a_blank_code(code, capsys):
    assert main(["explain", code]) == 2
    assert "unknown code ''" in capsys.readouterr().err
