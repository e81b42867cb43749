"""python -m benchmarks [modes] [rules] [compiling] [examples] [doctor] [scale]: print the tables of docs/figures.md."""

import argparse
import platform

import torch

from benchmarks import compiling, doctor, examples, modes, rules, scale

TABLES = {
    "modes": modes,
    "rules": rules,
    "compiling": compiling,
    "examples": examples,
    "doctor": doctor,
    "scale": scale,
}
ON_EACH_DEVICE = ("rules", "doctor")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}; all by default")
    parser.add_argument("--cuda-only", action="store_true", help="leave out the rows of the CPU")
    options = parser.parse_args()
    chosen = options.tables or TABLES
    if unknown := set(chosen) - set(TABLES):
        parser.error(f"no table is called {min(unknown)}; choose from {', '.join(TABLES)}")

    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {platform.machine()}, one thread")
    for name in chosen:
        if not options.cuda_only:
            print(f"\n{name}, on the CPU\n")
            TABLES[name].main()
        if name in ON_EACH_DEVICE and torch.cuda.is_available():
            print(f"\n{name}, on {torch.cuda.get_device_name()}\n")
            TABLES[name].main("cuda")


if __name__ == "__main__":  # The ranks of the tensor-parallel example import this file again.
    main()
