"""The `%%doctor` cell magic, which `%load_ext torchrules` registers."""

import argparse
import ast
import inspect
import shlex
import sys
import traceback
from types import CodeType
from typing import Any

from torchrules.diagnostics._block import cell_name, doctor
from torchrules.diagnostics._settings import TRACES, UsageError, known_codes


def load_ipython_extension(shell: Any) -> None:
    def magic(line: str, cell: str) -> Any:
        """Run the cell under the doctor: %%doctor [--verify] [--trace all] [--ignore CODE] [--source PACKAGE]"""
        __tracebackhide__ = True
        try:
            options = _parse(line)
            statements, last_expression = _compile_cell(shell, cell)
        except (UsageError, argparse.ArgumentError) as error:
            raise sys.modules["IPython.core.error"].UsageError(str(error)) from None
        with doctor(**options):
            exec(statements, shell.user_global_ns, shell.user_ns)
            return last_expression and eval(last_expression, shell.user_global_ns, shell.user_ns)

    shell.register_magic_function(magic, "cell", "doctor")


def _parse(line: str) -> dict[str, Any]:
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False, allow_abbrev=False)
    parser.add_argument("--verify", action="store_true", default=None)
    parser.add_argument("--trace", choices=TRACES)
    parser.add_argument("--ignore", action="append", default=[])
    parser.add_argument("--source", action="append", default=[])
    options, unknown = parser.parse_known_args(shlex.split(line, comments=True))
    if unknown:
        raise UsageError(f"%%doctor takes --verify, --trace, --ignore and --source, got {unknown[0]!r}")
    return {**vars(options), "ignore": known_codes(options.ignore, "%%doctor")}


def _compile_cell(shell: Any, cell: str) -> tuple[CodeType, CodeType | None]:
    """The code of the cell's statements and, if it ends in one, of the expression whose value it shows."""
    # The blank line stands for the magic's own, so that line numbers are the cell's.
    source = "\n" * (1 + _leading_blanks(cell)) + shell.transform_cell(cell)
    file = shell.compile.cache(source, _cell_number())
    body = ast.parse(source, file).body
    if compile(source, file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT).co_flags & inspect.CO_COROUTINE:
        raise UsageError(
            "%%doctor cannot await. Put the cell's code under `with torchrules.doctor():` instead."
        )
    expression = None
    if body and isinstance(last := body[-1], ast.Expr) and not _is_silenced(last, source):
        body, expression = body[:-1], shell.compile(ast.Expression(last.value), file, "eval")
    return shell.compile(ast.Module(body, []), file, "exec"), expression


def _is_silenced(statement: ast.stmt, source: str) -> bool:
    line = source.encode().splitlines()[(statement.end_lineno or statement.lineno) - 1]
    return line[statement.end_col_offset :].lstrip().startswith(b";")


def _leading_blanks(cell: str) -> int:
    """How many blank lines start the cell. IPython drops them as it transforms it."""
    return cell[: len(cell) - len(cell.lstrip())].count("\n")


def _cell_number() -> int:
    """The number of the running cell. IPython's versions differ on whether `execution_count` has moved on."""
    names = (cell_name(frame.f_code.co_filename) for frame, _ in traceback.walk_stack(sys._getframe()))
    return int("".join(filter(str.isdecimal, next(filter(None, names), "0"))))
