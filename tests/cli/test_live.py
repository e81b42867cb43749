"""A long run, on an emulated terminal."""

import fcntl
import os
import pty
import struct
import termios
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pyte
import pytest

from tests.cli.runner import BROKEN, CUT_CODE, CUT_LINE, MODEL, torchrules, write

#: Forty steps that take `seconds` by the doctor's clock.
RUN = """
    import types
    from torchrules.diagnostics import _session
    from torchrules.diagnostics._run import live

    _session.QUIET_SECONDS = 0
    live.time = types.SimpleNamespace(monotonic=lambda: step * {seconds} / 40)
    model = Net(cut=True)
    for step in {steps}:
        train(model, 1)
        {each}
    print()
    print("finished", flush=True)
"""


def on_terminal(*arguments, **variables):
    """Everything that was written, and the lines left on the screen."""
    controller, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 200, 100, 0, 0))

    def read():
        received = b""
        with suppress(OSError):
            while chunk := os.read(controller, 4096):
                received += chunk
        return received

    with ThreadPoolExecutor() as pool:
        reading = pool.submit(read)
        torchrules(
            *arguments, terminal=os.ttyname(terminal), **{"TERM": "xterm", "NO_COLOR": "", **variables}
        )
        os.close(terminal)
    os.close(controller)
    screen = pyte.Screen(100, 200)
    pyte.ByteStream(screen).feed(reading.result())
    return reading.result(), [line.rstrip() for line in screen.display]


@pytest.mark.parametrize(
    ("steps", "each", "own_line"),
    [
        ("range(40)", "print('.', end='', flush=True)", "." * 40),
        ("__import__('tqdm').trange(40, bar_format='bar {n}/{total}')", "pass", "bar 40/40"),
    ],
    ids=["unfinished-line", "tqdm"],
)
def test_errors_and_progress_appear_above_the_scripts_own_line(steps, each, own_line):
    _, lines = on_terminal("doctor", write("train.py", MODEL, RUN.format(steps=steps, each=each, seconds=20)))
    during = lines[: lines.index(own_line)]
    assert sum(line.startswith(f"error[{CUT_CODE}]: ") for line in during) == 1
    assert during[-1].startswith("torchrules: ") and during[-1].endswith("1 error so far")
    assert not any(line.startswith(own_line[:3]) for line in during)


@pytest.mark.parametrize(("seconds", "named", "explained"), [(1, 0, 0), (5, 1, 0), (20, 1, 1), (400, 0, 1)])
def test_a_pipe_gets_no_progress_and_only_a_long_run_explains_early(seconds, named, explained):
    each = "step == 39 and print('last step', file=__import__('sys').stderr)"
    script = write("train.py", MODEL, RUN.format(steps="range(40)", each=each, seconds=seconds))
    during, _, report = torchrules("doctor", script).stderr.partition("last step")
    assert during.count(f"found error[{CUT_CODE}] at train.py:{CUT_LINE}") == named
    assert (during.count("= help: "), report.count("= help: ")) == (explained, 1)
    assert "so far" not in during and "\x1b" not in during + report


def test_colour_on_a_terminal_unless_refused():
    script = write("train.py", BROKEN)
    assert b"\x1b[1;31merror" in on_terminal("doctor", script)[0]
    assert b"\x1b" not in on_terminal("doctor", script, NO_COLOR="1")[0]


def test_an_ascii_locale():
    result = torchrules("doctor", write("é.py", BROKEN.replace("hidden", "caché")), LC_ALL="C")
    assert result.stderr.isascii() and r"cach\xe9" in result.stderr
