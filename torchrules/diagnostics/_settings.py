"""The doctor's options, and `[tool.torchrules]` in pyproject.toml."""

import codecs
import difflib
import os
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from torchrules.diagnostics._model import SEVERITIES, Severity

FORMATS = ("text", "json", "sarif", "html")
TRACES = ("auto", "all")
_CHOICES = {"format": FORMATS, "trace": TRACES, "fail-on": SEVERITIES}


class UsageError(ValueError):
    """A bad option or configuration. Its message is one line."""


@dataclass(frozen=True)
class Settings:
    ignore: frozenset[str] = frozenset()
    verify: bool = False
    trace: str = "auto"
    max_steps: int | None = None
    format: str = "text"
    source: frozenset[str] = frozenset()
    fail_on: Severity = "warning"

    @property
    def session_options(self) -> dict[str, Any]:
        """The arguments of `Session` that these settings decide."""
        return {"verify": self.verify, "trace_all": self.trace == "all", "source": self.source}

    def overridden(self, ignore: frozenset[str], source: frozenset[str], **options: Any) -> "Settings":
        """These settings with the options that are not `None` in place. `ignore` and `source` add to theirs."""
        given = {name: value for name, value in options.items() if value is not None}
        return replace(self, ignore=self.ignore | ignore, source=self.source | source, **given)


def load_settings(*folders: Path) -> Settings:
    """The settings in the nearest `[tool.torchrules]` at or above the first of the folders that has one."""
    for folder in folders:
        for parent in (folder, *folder.parents):
            path = parent / "pyproject.toml"
            table = _read_table(path)
            if table is not None:
                return _parse(table, f"{path}: [tool.torchrules]", parent)
    return Settings()


def known_codes(values: Iterable[str], where: str) -> frozenset[str]:
    """The finding codes in `values`, each of which may list several with commas. An unknown one is an error."""
    return frozenset(known_code(code, where) for code in _items(values))


def known_sources(names: Iterable[str], where: str, root: Path) -> frozenset[str]:
    """The packages' dotted names, and the folders made absolute, that are to count as the user's code."""
    found = set()
    for name in _items(names):
        if name.partition(".")[0] in ("torch", "torchrules"):
            raise UsageError(f"{where}: {name!r} cannot count as your own code. Name a package that uses it.")
        is_dotted = all(part.replace("-", "_").isidentifier() for part in name.split("."))
        if not is_dotted and not (root / name).is_dir():
            raise UsageError(
                f"{where}: {name!r} is neither a package's name, as you import it, nor a folder."
            )
        found.add(name if is_dotted else os.path.abspath(root / name))
    return frozenset(found)


def _items(values: Iterable[str]) -> list[str]:
    parts = ",".join([values] if isinstance(values, str) else values).split(",")
    return [part.strip() for part in parts if part.strip()]


def known_code(written: str, where: str) -> str:
    from torchrules.diagnostics._findings import CODES  # Only now, to keep `--help` fast.

    code = written.strip()
    if code not in CODES:
        advice = suggest(code, CODES) or "`torchrules explain` lists the codes."
        raise UsageError(f"{where}: unknown code {code!r}. {advice}")
    return code


def suggest(word: str, known: Collection[str]) -> str | None:
    nearest = difflib.get_close_matches(word.lower(), list(known), n=1, cutoff=0.5)
    return f"Did you mean {nearest[0]!r}?" if nearest else None


def _read_table(path: Path) -> object:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        document = tomllib.loads(_decode(path.read_bytes()))
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None
    tools = document.get("tool")
    return tools.get("torchrules") if isinstance(tools, dict) else None


def _decode(data: bytes) -> str:
    # Every key and value of ours is ASCII, so a legacy encoding elsewhere in the file does no harm.
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse(table: object, where: str, root: Path) -> Settings:
    if not isinstance(table, dict):
        raise UsageError(f"{where} must be a table, got {table!r}")
    keys = [field.name.replace("_", "-") for field in fields(Settings)]
    values: dict[str, Any] = {}
    for key, value in table.items():
        if key not in keys:
            advice = suggest(key, keys) or f"The keys are {', '.join(keys)}."
            raise UsageError(f"{where}: unknown key {key!r}. {advice}")
        if expected := _mismatch(key, value):
            raise UsageError(f"{where}: {key} must be {expected}, got {value!r}")
        values[key.replace("-", "_")] = value
    ignore, source = values.pop("ignore", ()), values.pop("source", ())
    return Settings(known_codes(ignore, where), source=known_sources(source, where, root), **values)


def _mismatch(key: str, value: object) -> str | None:
    """A description of what this key takes, if the value is not that."""
    if key in ("ignore", "source"):
        fits = isinstance(value, list) and all(isinstance(code, str) for code in value)
        return None if fits else f"a list of {'codes' if key == 'ignore' else 'packages'}"
    if key == "verify":
        return None if isinstance(value, bool) else "true or false"
    if key == "max-steps":
        return None if type(value) is int and value >= 1 else "a whole number of at least 1"
    choices = _CHOICES[key]
    return None if value in choices else f"one of {', '.join(choices)}"
