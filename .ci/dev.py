"""Set up an environment in .venv, then run one of the project's jobs in it. Needs only Python."""

import argparse
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
#: The second serves where the first has no wheel.
DEVELOPMENT_TORCH, ANY_TORCH = "torch==2.13.0", "torch>=2.10"
PIP = ["-m", "pip", "install", "--quiet", "--disable-pip-version-check"]

#: Python, and where torch comes from. conda-forge has small CPU builds. The last is the newest release, by name,
#: so that a cap or a stale index is an error and not a quiet test of an older one.
MATRIX = {
    "3.10": ("conda", "pytorch-cpu=2.10"),
    "3.12": ("conda", "pytorch-cpu=2.11"),
    "3.13": ("conda", "pytorch-cpu=2.13"),
    "3.14": ("pip", "torch==2.16.*"),
}
USES_CUDA = re.compile(r"NEEDS_CUDA|def \w+\([^)]*\bdevice\b")
SHOW_VERSIONS = "import sys, torch; print('Python', sys.version.split()[0], 'torch', torch.__version__)"


def run(*command: object) -> None:
    status = subprocess.run([str(part) for part in command], cwd=ROOT).returncode
    if status:
        sys.exit(status)


def python_in(folder: Path) -> Path:
    candidates = (folder / "bin/python", folder / "Scripts/python.exe", folder / "python.exe")
    return next((path for path in candidates if path.exists()), candidates[0])


def install(folder: Path, torch: list[str], *package: str) -> Path:
    """Install the first of these torches that can be had, then the package, once for this pyproject.toml."""
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + repr((ROOT, torch, package)).encode())
    stamp = folder / f"installed-{digest.hexdigest()[:12]}"
    if not stamp.exists():
        print(f"Installing into {folder.name}. The next run of this command skips that.", flush=True)
        if not python_in(folder).exists():
            # Some interpreters, such as uv's on macOS, cannot run as a copy.
            venv.create(folder, with_pip=True, symlinks=os.name != "nt")
        python = python_in(folder)
        # Torch goes first, or the package's own range would fetch the newest release.
        if torch and all(subprocess.run([python, *PIP, each]).returncode for each in torch):
            sys.exit(f"pip could not install {' or '.join(torch)}.")
        run(python, *PIP, *package)
        stamp.touch()
    return python_in(folder)


def development(extras: str) -> Path:
    return install(ROOT / ".venv", [DEVELOPMENT_TORCH, ANY_TORCH], "--editable", f".[{extras}]")


def test(python: Path, arguments: list[str]) -> None:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # Many tests start a process, and each would compile the package again where Python writes no bytecode.
    run(python, "-m", "compileall", "-q", "torchrules")
    in_parallel = ["--numprocesses=auto", "--maxprocesses=4", "--dist=worksteal"]
    run(python, "-m", "pytest", "-q", *in_parallel, *arguments)


def browser(arguments: list[str]) -> None:
    # Without it the tests would be skipped, and this job would pass.
    if shutil.which("chromium") is None:
        sys.exit("The browser tests need `chromium` on the PATH. On Debian: apt install chromium")
    test(development("test,lint,browser"), ["-m", "frameworks", "tests/reports", *arguments])


def lint() -> None:
    python = development("test,lint")
    run(python, "-m", "ruff", "check", ".")
    run(python, "-m", "ruff", "format", "--check", ".")
    run(python, "-m", "mypy")


def matrix(arguments: list[str]) -> None:
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if conda is None:
        sys.exit("The matrix needs micromamba, mamba or conda on the PATH, to install each Python.")
    chosen = [version for version in MATRIX if version in arguments] or list(MATRIX)
    for version in chosen:
        source, torch = MATRIX[version]
        folder = ROOT / f".venv-{version}"
        if not folder.exists():
            packages = [f"python={version}", "pip", *([torch] if source == "conda" else [])]
            run(conda, "create", "-qy", "-p", folder, "--override-channels", "-c", "conda-forge", *packages)
        python = install(folder, [torch] * (source == "pip"), "--editable", ".[test]")
        # Otherwise a wheel that is imported first loads the system's C++ library, which conda's torch cannot use.
        os.environ["LD_PRELOAD"] = str(next(folder.glob("lib/libstdc++.so.6"), ""))
        run(python, "-c", SHOW_VERSIONS)
        test(python, [argument for argument in arguments if argument not in MATRIX])


def gpu(arguments: list[str]) -> None:
    """Use the interpreter at hand and install nothing, since a GPU machine may have no network."""
    needed = ("torch", "rich", "executing", "jinja2", "pytest", "numpy", "scipy", "hypothesis")
    if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
        sys.exit(
            f"{sys.executable} lacks {', '.join(missing)}. Install them, or put their wheels on PYTHONPATH."
        )
    if subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode:
        sys.exit("Torch sees no CUDA device, so every test would be skipped.")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # The other files may import what is not installed there.
    files = [path for path in ROOT.glob("tests/**/test_*.py") if USES_CUDA.search(path.read_text("utf-8"))]
    options = ["--numprocesses=auto", "--maxprocesses=8"] if importlib.util.find_spec("xdist") else []
    if not importlib.metadata.entry_points(group="pytest11", name="torchrules"):
        options += ["-p", "torchrules.testing._pytest"]
    run(sys.executable, "-c", SHOW_VERSIONS)
    run(sys.executable, "-m", "pytest", "-q", "-m", "cuda", *options, *sorted(files), *arguments)
    run(sys.executable, "-m", "benchmarks", "--cuda-only", "rules", "doctor")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["demo", "test", "browser", "lint", "bench", "matrix", "gpu"])
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to pytest or the benchmarks")
    options = parser.parse_args()
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("torchrules needs Python 3.10 or newer.")
    if options.job == "demo":
        run(development("demo"), "examples/digits/demo.py")
    elif options.job == "test":
        test(development("test,lint"), options.arguments)
    elif options.job == "browser":
        browser(options.arguments)
    elif options.job == "bench":
        run(development("test,lint"), "-m", "benchmarks", *options.arguments)
    elif options.job == "lint":
        lint()
    elif options.job == "gpu":
        gpu(options.arguments)
    else:
        matrix(options.arguments)


if __name__ == "__main__":
    main()
