"""Each script is run by python and by the doctor, and must not be able to tell."""

import zipfile
from pathlib import Path

import pytest

from tests.cli.runner import BROKEN, CUT_LINE, HEALTHY, doctor, python, read_report, write

INTROSPECT = """
    import os, pickle, sys
    import sibling

    class Mine:
        pass

    print(sys.argv, os.path.abspath(sys.path[0]), sibling.__name__)
    print(__name__, __file__, __package__, __spec__ and __spec__.name, sorted(globals()))
    print(sys.modules["__main__"].Mine is type(pickle.loads(pickle.dumps(Mine()))))
    print(repr(sys.stdin.read()))
"""


def assert_same(*arguments, stdin=""):
    expected = python(*arguments, stdin=stdin)
    result, report = doctor(*arguments, stdin=stdin)
    assert result.stdout == expected.stdout
    assert result.stderr.splitlines()[:-1] == expected.stderr.splitlines()
    assert report["script_exit"] == expected.status
    return expected


@pytest.mark.parametrize("name", ["train.py", "a folder/é [v2] (1).py", "./no-suffix"])
def test_a_file(name):
    write(Path(name).with_name("sibling.py"))
    arguments = ["--format", "x", "-m", "--", "--help", ""]
    assert "'fed'" in assert_same(write(name, INTROSPECT), *arguments, stdin="fed").stdout


def test_a_link_imports_the_siblings_of_its_target():
    write("real/sibling.py")
    Path("link.py").symlink_to(write("real/train.py", INTROSPECT))
    assert assert_same("link.py").status == 0


@pytest.mark.parametrize("module", ["package", "package.train"])
def test_a_module(module):
    write("sibling.py")
    write("package/__init__.py", "print('imported once')")
    write("package/__main__.py", INTROSPECT)
    write("package/train.py", INTROSPECT)
    assert assert_same("-m", module, "--verify", "--", "x").status == 0


def test_a_folder_and_a_zip():
    with zipfile.ZipFile("app.zip", "w") as archive:
        archive.write(write("app/__main__.py", INTROSPECT), "__main__.py")
        archive.write(write("app/sibling.py"), "sibling.py")
    assert assert_same("app").status == assert_same("app.zip").status == 0


def test_a_script_on_stdin():
    assert_same("-", "x", stdin="import sys; print(sys.argv, __file__)")
    location = doctor("-", stdin=BROKEN)[1]["findings"][0]["location"]
    assert (location["file"], location["line"]) == ("<stdin>", CUT_LINE)


@pytest.mark.parametrize(
    "source",
    [
        "def f(:\n    pass\n",
        "if True:\nx = 1\n",
        "def f():\n    raise ValueError('x')\ntry:\n    f()\nfinally:\n    {}['y']\n",
        "raise SystemExit('a message')",
        "raise SystemExit(258)",
        "import sys; sys.excepthook = lambda *error: print('hooked', error[1]); 1 / 0",
        "import atexit, sys; atexit.register(print, 'last', file=sys.stderr)",
        "import threading, time; threading.Thread(target=lambda: time.sleep(0.2) or print('late')).start()",
        "import sys; sys.stderr.close(); sys.stdout.close()",
        "import os, sys\nif os.fork() == 0:\n    sys.exit(5)\nprint(os.wait()[1] >> 8)",
    ],
)
def test_failing_and_ending(source):
    assert_same(write("train.py", source))


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: ("#\n" + text).replace("\n", "\r\n").encode(),
        lambda text: ("#\n" + text).encode("utf-8-sig"),
        lambda text: ("# coding: latin-1\n" + text).encode("latin-1"),
    ],
    ids=["crlf", "bom", "latin-1"],
)
def test_however_the_file_was_saved(encode):
    Path("é [1].py").write_bytes(encode(BROKEN.replace("hidden", "caché")))
    location = doctor("é [1].py")[1]["findings"][0]["location"]
    assert (location["file"], location["line"]) == ("é [1].py", CUT_LINE + 1)
    assert location["source"].strip() == "caché = torch.tensor(caché.tolist())"


def test_a_change_of_directory():
    write("elsewhere/empty")
    _, report = doctor(write("src/train.py", "import os; os.chdir('elsewhere')\n", BROKEN))
    assert report["findings"][0]["location"]["file"] == "src/train.py"


def test_a_thread_that_outlives_the_script_is_watched():
    late = "import threading; threading.Timer(0.2, train, [model]).start()"
    assert doctor(write("train.py", HEALTHY, late))[1]["backward_passes"] == 6


@pytest.mark.parametrize("first_import", ["import torch.nn", "from torchrules import Rule"])
def test_the_script_is_the_first_to_import_torch(first_import):
    prelude = f"""
        import os, sys
        print("torch" in sys.modules)
        {first_import}
    """
    script = write("train.py", prelude, HEALTHY, "print(type(torch.__loader__).__name__)")
    result = python("-m", "torchrules", "doctor", "--output", "report.json", script)
    assert (result.status, result.stdout) == (0, "False\nSourceFileLoader\n")
    assert read_report()["backward_passes"] == 3


def test_a_fork_warns_only_of_the_scripts_own_threads():
    source = """
        import os, threading, time, warnings
        for threads in (0, 1):
            if threads:
                threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                filters = list(warnings.filters)
                for _ in range(2):
                    if os.fork() == 0:
                        os._exit(warnings.filters != filters)
                    print(os.wait()[1], warnings.filters == filters)
            print([(warning.category, warning.lineno) for warning in caught])
    """
    script = write("train.py", source)
    assert python("-m", "torchrules", "doctor", script).stdout == python(script).stdout != ""
