"""Set up an environment in .venv, then run one of the project's jobs in it. Needs only Python."""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DEVELOPMENT_TORCH = "torch==2.13.0"

#: Python, and where torch comes from. conda-forge has small CPU builds; pip has the newest release.
MATRIX = {
    "3.10": ("conda", "pytorch-cpu=2.10"),
    "3.11": ("pip", "torch"),
    "3.12": ("conda", "pytorch-cpu=2.10"),
    "3.13": ("conda", "pytorch-cpu"),
}
SHOW_VERSIONS = "import sys, torch; print('Python', sys.version.split()[0], 'torch', torch.__version__)"


def run(*command: object) -> None:
    status = subprocess.run([str(part) for part in command], cwd=ROOT).returncode
    if status:
        sys.exit(status)


def python_in(folder: Path) -> Path:
    candidates = (folder / "bin/python", folder / "Scripts/python.exe", folder / "python.exe")
    return next((path for path in candidates if path.exists()), candidates[0])


def install(folder: Path, *steps: list[str]) -> Path:
    """Run `pip install` for each step, unless that was done for this pyproject.toml."""
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + repr((ROOT, steps)).encode())
    stamp = folder / f"installed-{digest.hexdigest()[:12]}"
    if not stamp.exists():
        print(f"Installing into {folder.name}. This happens once.", flush=True)
        if not python_in(folder).exists():
            venv.create(folder, with_pip=True)
        for step in steps:
            run(python_in(folder), "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *step)
        stamp.touch()
    return python_in(folder)


def development(extras: str) -> Path:
    # Torch goes first, or the package's own range would fetch the newest release.
    return install(ROOT / ".venv", [DEVELOPMENT_TORCH], ["--editable", f".[{extras}]"])


def test(python: Path, arguments: list[str]) -> None:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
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
        python = install(folder, *([[torch]] if source == "pip" else []), ["--editable", ".[test]"])
        run(python, "-c", SHOW_VERSIONS)
        test(python, [argument for argument in arguments if argument not in MATRIX])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["demo", "test", "browser", "lint", "bench", "matrix"])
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
    else:
        matrix(options.arguments)


if __name__ == "__main__":
    main()
