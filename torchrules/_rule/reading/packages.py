"""Whose code is read, and what is assumed of the code that is not."""

import functools
import sys
import sysconfig
from typing import Any

from torchrules._words import word_set

#: Their code keeps no state of the user's. In a test, every `assert` leads into the last.
_LIBRARIES = sys.stdlib_module_names | word_set("torch torchrules triton numpy scipy jax jaxlib _pytest")
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("purelib", "platlib")})
#: Their code does nothing but compute, and change what it is given.
_ONLY_COMPUTING = word_set("""
    torch torchrules triton numpy scipy jax jaxlib math cmath operator functools itertools collections contextlib
    copy dataclasses enum abc typing types random builtins _operator _functools _collections _random numbers
    weakref _weakref
""")
#: These only read the time, or write text that a second run can do without.
_ONLY_REPORTING = word_set("logging warnings _warnings time")
_WORKERS = word_set("""
    threading.Thread concurrent.futures concurrent.futures.thread.ThreadPoolExecutor joblib joblib.parallel.Parallel
    concurrent.futures.process.ProcessPoolExecutor multiprocessing multiprocessing.pool.Pool
""")
_ACTING_PARTS = ("torch.optim", "torch.utils.tensorboard")


def is_library(module: Any) -> bool:
    return package_of(module) in _LIBRARIES


def is_users(module: Any, homes: frozenset[str]) -> bool:
    """Whether a module is the user's own. An installed package's is only if that is among `homes`."""
    if is_library(module):
        return False
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return package_of(module) in homes or not file.startswith(_INSTALLED)


def is_extension(function: Any) -> bool:
    """Whether a built-in function is somebody's compiled code, which can use a tensor's memory unseen."""
    return function.__module__ is not None and not is_library(function.__module__)


def holds_arrays(module: Any) -> bool:
    """Whether its objects are values, such as sparse matrices, whose methods may read any of their attributes."""
    return package_of(module) in ("numpy", "scipy") or str(module).startswith("torch.distributions")


def has_workers(name: str) -> bool:
    """Whether the module or class of this full name runs functions on other threads or in other processes."""
    return name in _WORKERS


@functools.lru_cache(maxsize=1024)
def only_computes(module: Any) -> bool:
    return package_of(module) in _ONLY_COMPUTING and not str(module).startswith(_ACTING_PARTS)


def acts(module: Any) -> bool:
    """Whether its code is known to do what must not be done twice, as a queue's or an optimizer's does."""
    is_standard = package_of(module) in sys.stdlib_module_names and package_of(module) not in _ONLY_REPORTING
    return str(module).startswith(_ACTING_PARTS) or (is_standard and not only_computes(module))


def package_of(module: Any) -> str:
    return str(module).partition(".")[0]
