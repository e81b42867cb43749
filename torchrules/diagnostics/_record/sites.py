"""Turns frames into `Site`s, and decides whose code each is: the user's, a library's, torch's or ours."""

import contextlib
import dis
import functools
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

import torch

import torchrules
from torchrules._torch.op_mode import STAND_IN
from torchrules._torch.patch_points import GRAD_MODE_DECORATOR_FILE
from torchrules.diagnostics import _sources
from torchrules.diagnostics._record.facts import Bypass, GradSwitch
from torchrules.diagnostics._record.stacks import Site, Stack, Whose

_WhoseFile = Whose | Literal["ours"]


class KnownCaller(NamedTuple):
    """A frame that is waiting for a call to return, with what lies outwards from it, so that a search can end there."""

    frame: FrameType | None
    site: Site | None
    bypass: Bypass | None


_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(torchrules.__file__) + os.sep
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_GRAD_MODE_FILE = torch.autograd.grad_mode.__file__
_TYPED_IN = ("<stdin>", "<string>", "<console>", "<ipython-input", "<python-input", "<doctest")
_INSTALLED = {"site-packages", "dist-packages"}

_files: dict[str, _WhoseFile] = {}
_sites: dict[tuple[int, int], Site] = {}


#: For each session, the installed packages that are the user's own, and whether any code of theirs was met.
_adopted: list[dict[str, bool]] = []


def adopt(packages: dict[str, bool]) -> None:
    """Count these packages, or folders, as the user's own code until `disown`, and read what is loaded."""
    _adopted.append(packages)
    foreign = {"torch", *sys.stdlib_module_names}
    for name in reversed(list(sys.modules)):  # A package comes after the modules that it has imported.
        if name.partition(".")[0] in foreign or type(module := sys.modules.get(name)) is not types.ModuleType:
            continue
        file = module.__dict__.get("__file__")
        if isinstance(file, str) and file.endswith(".py"):
            if _classify(file) == "user":
                _sources.remember(file)
            elif not any(_adopted):  # Without `--source`, no part of an installed package is the user's.
                foreign.add(name)
    if packages:
        _files.clear()
        _sites.clear()


def disown(packages: dict[str, bool]) -> None:
    """Undo `adopt` for these packages."""
    _adopted[:] = [each for each in _adopted if each is not packages]
    if not _adopted:
        _sources.current.clear()
    if packages or not _adopted:
        _files.clear()
        _sites.clear()


def whose_file(file: str) -> _WhoseFile:
    """Whose code a file is. The source of the user's and of libraries is kept for the report."""
    known = _files.get(file)
    if known is None:
        known = _files[file] = _classify(file)
        if known in ("user", "library"):
            _sources.remember(file)
    return known


def is_users(frame: FrameType) -> bool:
    """Whether the frame runs the user's code."""
    return whose_file(frame.f_code.co_filename) == "user"


def _classify(file: str) -> _WhoseFile:
    if file.startswith((_OURS, "<torchrules")):
        return "ours"
    if file.startswith("<"):
        return "user" if file.startswith(_TYPED_IN) else "torch"
    if file.startswith(_TORCH) or "torchinductor_" in file:
        return "torch"
    matches = [(packages, name) for packages in _adopted for name in packages if _is_in(file, name)]
    for packages, name in matches:
        packages[name] = True
    if matches:
        return "user"
    if not _INSTALLED.isdisjoint(file.split(os.sep)):
        return "library"
    # Launchers such as `pytest` and `torchrules` sit beside the interpreter.
    is_launcher = os.path.dirname(file) == os.path.dirname(sys.executable) and not file.endswith(".py")
    return "torch" if is_launcher or file.startswith(_STDLIB) else "user"


def _is_in(file: str, package: str) -> bool:
    if os.path.isabs(package):
        return os.path.abspath(file).startswith(package + os.sep)
    parts = file.removesuffix(".py").split(os.sep)
    start = max((at + 1 for at, part in enumerate(parts) if part in _INSTALLED), default=0)
    wanted = package.replace("-", "_").split(".")
    return parts[start : start + len(wanted)] == wanted if start else f".{package}." in f".{'.'.join(parts)}."


def keep_source(spec: ModuleSpec) -> None:
    """Read a file of the user's as it is imported, since it may be edited before its first op."""
    if spec.origin and spec.origin.endswith(".py") and _classify(spec.origin) == "user":
        _sources.remember(spec.origin, anew=True)


def whose_class(cls: type) -> Whose:
    """Whose code a class is. It is the user's if any of its methods is."""
    if cls.__module__.partition(".")[0] == "torch":
        return "torch"
    codes = [code for member in vars(cls).values() if (code := code_of(member))]
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    files = [code.co_filename for code in codes] or [file or "<stdin>"]
    return "user" if any(whose_file(each) == "user" for each in files) else "library"


def code_of(member: Any) -> CodeType | None:
    """The code that was written for a function or method, beneath its decorators."""
    for _ in range(16):
        if isinstance(member, staticmethod | classmethod):
            member = member.__func__
        elif type(member).__name__ in ("function", "method") and hasattr(member, "__wrapped__"):
            member = member.__wrapped__
        else:
            break
    return member.__code__ if type(member).__name__ in ("function", "method") else None


def site_at(code: CodeType, line: int, offset: int = -1) -> Site:
    """The one `Site` for this instruction, or for this line if no offset is known."""
    whose = whose_file(code.co_filename)
    site = Site(code, offset, line, "torch" if whose == "ours" else whose)
    return _sites.setdefault((id(code), offset if offset >= 0 else -line), site)


def site_of(frame: FrameType) -> Site:
    code = frame.f_code
    return _sites.get((id(code), frame.f_lasti)) or site_at(code, frame.f_lineno or 1, frame.f_lasti)


def user_frame(frame: FrameType | None) -> FrameType | None:
    """The innermost frame of the user's code, from this one outwards."""
    while frame is not None:
        code = frame.f_code
        whose = _files.get(code.co_filename) or whose_file(code.co_filename)
        if whose == "user" and code.co_name != STAND_IN:
            break
        frame = frame.f_back
    return frame


def nearest_user_site(frame: FrameType | None, known: KnownCaller | None = None) -> Site | None:
    """What `user_site` gives for the stack from this frame, without making the stack."""
    inside = None
    while frame is not None:
        if known and frame is known.frame and inside is None:
            return known.site
        code = frame.f_code
        whose = _files.get(code.co_filename) or whose_file(code.co_filename)
        if whose == "user" and code.co_name != STAND_IN:
            return site_of(frame).over(inside)
        if whose == "library" and inside is None and code.co_name != STAND_IN:
            inside = site_of(frame)
        frame = frame.f_back
    return inside


def is_inside_apply(frame: FrameType | None) -> bool:
    """Whether the `apply` of a `Rule`, or the patched one of a Function, is running."""
    while frame is not None:
        code = frame.f_code
        if code.co_name == "apply" and whose_file(code.co_filename) == "ours":
            return True
        frame = frame.f_back
    return False


def frames_from(frame: FrameType | None) -> list[FrameType]:
    """The frames from this one outwards to the script's top level, without the doctor's own."""
    found = []
    while frame is not None:
        code = frame.f_code
        name = code.co_name
        if (_files.get(code.co_filename) or whose_file(code.co_filename)) != "ours" and name != STAND_IN:
            found.append(frame)
            if name == "<module>" and frame.f_globals.get("__name__") == "__main__":
                break  # Whatever runs the script is not part of it.
        frame = frame.f_back
    return found


def first_frame_from(frame: FrameType | None) -> FrameType | None:
    """The innermost frame, from this one outwards, that is not the doctor's own."""
    while frame is not None and (
        whose_file(frame.f_code.co_filename) == "ours" or frame.f_code.co_name == STAND_IN
    ):
        frame = frame.f_back
    return frame


def stack_from(frame: FrameType | None) -> Stack:
    """The sites of `frames_from(frame)`."""
    return sites_of(frames_from(frame))


def sites_of(frames: list[FrameType]) -> Stack:
    return tuple([_sites.get((id(each.f_code), each.f_lasti)) or site_of(each) for each in frames])


def current_stack() -> Stack:
    return stack_from(sys._getframe(1))


@contextlib.contextmanager
def variables_of(frame: FrameType) -> Iterator[Any]:
    """Yield a frame's variables. Before Python 3.13 that makes a copy, which is cleared so that it keeps no tensor."""
    is_copy = sys.version_info < (3, 13) and frame.f_code.co_flags & 1  # CO_OPTIMIZED
    if is_copy and _calls_locals(frame.f_code):
        yield {}  # The function may hold that very copy.
        return
    variables = frame.f_locals
    try:
        yield variables
    finally:
        if is_copy and frame.f_trace is None:
            variables.clear()


@functools.lru_cache(maxsize=1024)
def _calls_locals(code: CodeType) -> bool:
    if {"locals", "vars"}.isdisjoint(code.co_names):
        return False
    return any(
        each.opname == "LOAD_GLOBAL" and each.argval in ("locals", "vars")
        for each in dis.get_instructions(code)
    )


def describe_switch(caller: FrameType, *, inference: bool, in_libraries: bool) -> GradSwitch | None:
    """Where and how `caller` turns grad mode off. Outside the user's code that is `None`, unless `in_libraries`."""
    switch = GradSwitch(None, "inference_mode" if inference else "set_grad_enabled")
    if caller.f_code.co_filename == _GRAD_MODE_FILE and caller.f_back is not None:
        switch.kind, caller = "no_grad", caller.f_back
    if not in_libraries and not is_users(caller):
        return None
    switch.site = nearest_user_site(caller)
    if caller.f_code.co_filename == GRAD_MODE_DECORATOR_FILE:
        with variables_of(caller) as variables:
            decorated = code_of(variables.get("func"))
        if decorated is not None and whose_file(decorated.co_filename) in ("user", "library"):
            switch.decorated = site_at(decorated, decorated.co_firstlineno)
    return switch
