"""Quantisation-aware training under the doctor: with its rule bypassed, then with that line fixed."""

import subprocess
import sys
from pathlib import Path

for script, expected_status in (("broken.py", 1), ("fixed.py", 0)):
    print(f"\n$ torchrules doctor {script}", flush=True)
    done = subprocess.run([sys.executable, "-m", "torchrules", "doctor", script], cwd=Path(__file__).parent)
    if done.returncode != expected_status:
        sys.exit(f"The doctor exited with status {done.returncode}, not {expected_status}.")
