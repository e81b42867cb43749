"""python -m benchmarks [modes] [rules] [doctor]: print the tables of docs/figures.md."""

import argparse
import platform

import torch

from benchmarks import doctor, modes, rules

TABLES = ("modes", "rules", "doctor")

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}; all by default")
chosen = parser.parse_args().tables or TABLES
if unknown := set(chosen) - set(TABLES):
    parser.error(f"no table is called {min(unknown)}; choose from {', '.join(TABLES)}")

torch.set_num_threads(1)
print(f"torch {torch.__version__}, Python {platform.python_version()}, {platform.machine()}, one thread\n")
if "modes" in chosen:
    modes.main()
if "rules" in chosen:
    for device in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
        print(f"\nRules on {torch.cuda.get_device_name() if device == 'cuda' else 'the CPU'}\n")
        rules.main(device)
if "doctor" in chosen:
    print("\nThe doctor\n")
    doctor.main()
