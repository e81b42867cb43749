"""The `torchrules` command. Importing this module imports neither torch nor rich."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from torchrules import __version__
from torchrules.diagnostics._model import SEVERITIES
from torchrules.diagnostics._settings import (
    FORMATS,
    TRACES,
    UsageError,
    known_code,
    known_codes,
    known_sources,
    load_settings,
    suggest,
)
from torchrules.diagnostics._statuses import ExitStatus

_EXIT_STATUSES = """\
exit status:
  0  no error or warning (or what --fail-on names)
  1  at least one, whether or not the script crashed
  2  wrong usage
  3  the script failed, with no such finding
  4  the doctor itself failed, so its report is incomplete"""
_POSITIONAL = ("command", "script", "module", "code")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        arguments = _parse(sys.argv[1:] if argv is None else argv)
        return _doctor(arguments) if arguments.command == "doctor" else _explain(arguments.code)
    except UsageError as error:
        print(f"torchrules: {error}", file=sys.stderr)
        return ExitStatus.WRONG_USAGE


def _parse(words: Sequence[str]) -> argparse.Namespace:
    if words and words[0].endswith(".py"):
        raise UsageError(f"name a command first, as in `torchrules doctor {words[0]}`")
    arguments, unknown = _parser().parse_known_args(words)
    if unknown:
        options = [f"--{name.replace('_', '-')}" for name in vars(arguments) if name not in _POSITIONAL]
        advice = suggest(unknown[0].partition("=")[0], options)
        advice = advice or f"See `torchrules {arguments.command} --help`."
        raise UsageError(f"unknown argument {unknown[0]!r}. {advice}")
    return arguments


def _doctor(arguments: argparse.Namespace) -> int:
    from torchrules.diagnostics._run.command import DoctorCommand
    from torchrules.diagnostics._run.destination import Destination, format_of
    from torchrules.diagnostics._run.script import Script

    words = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    if arguments.module is not None:
        words = [*arguments.module, *arguments.script]
    if not words:
        raise UsageError("name a script to run, as in `torchrules doctor train.py`, or a module after -m")
    script = Script(words[0], words[1:], is_module=arguments.module is not None)
    script.check()

    settings = load_settings(script.folder, Path.cwd()).overridden(
        known_codes(arguments.ignore, "--ignore"),
        known_sources(arguments.source, "--source", Path.cwd()),
        fail_on=arguments.fail_on,
        verify=arguments.verify or None,
        trace=arguments.trace,
        max_steps=arguments.max_steps,
        format=arguments.format or format_of(arguments.output),
    )
    destination = Destination(arguments.output, settings.format)
    destination.check(script.path)
    return DoctorCommand(settings, destination).run(script)


def _explain(code: str | None) -> int:
    from torchrules.diagnostics._report.explanation import print_codes, print_explanation

    try:
        if code is None:
            print_codes()
        else:
            print_explanation(known_code(code, "explain"))
        sys.stdout.flush()
    except BrokenPipeError:  # As under `| head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return ExitStatus.CLEAN


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="torchrules", description="Find the line where a gradient was lost.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"torchrules {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="{doctor,explain}")

    doctor = commands.add_parser(
        "doctor",
        help="run a script and report bypassed rules and lost gradients",
        description="Run a script as python would, and report bypassed rules and lost gradients.",
        usage="%(prog)s [options] script.py [args]\n       %(prog)s [options] -m module [args]",
        epilog=_EXIT_STATUSES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        prog="torchrules doctor",
        allow_abbrev=False,
    )
    add = doctor.add_argument
    add("--format", choices=FORMATS, help="default: by the suffix of --output, else text")
    add("--output", metavar="FILE", help="write the report here, not to stderr; - is stdout")
    add("--max-steps", type=_positive, metavar="N", help="stop after N backward passes")
    add("--ignore", action="append", default=[], metavar="CODE", help="silence a finding; may be repeated")
    add(
        "--fail-on", choices=SEVERITIES[::-1], help="the least severity that gives status 1; default: warning"
    )
    add(
        "--source",
        action="append",
        default=[],
        metavar="PACKAGE",
        help="treat it as your own code; may be repeated",
    )
    add("--verify", action="store_true", help="also check custom backwards that cannot be replayed")
    add("--trace", choices=TRACES, help="all: trace every step in full, for one-off faults")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as python -m does")
    add("script", nargs=argparse.REMAINDER, help="the script and its own arguments; - reads it from stdin")

    explain = commands.add_parser("explain", help="describe a finding code, or list them all")
    explain.add_argument("code", nargs="?", metavar="CODE")
    return parser
