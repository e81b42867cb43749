import re
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parents[1] / "examples/digits/demo.py"


def test_the_doctor_names_the_bypass_and_the_fix_learns():
    done = subprocess.run([sys.executable, DEMO], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    broken, fixed = map(float, re.findall(r"accuracy: ([\d.]+)%", done.stdout))
    assert broken < 70
    assert fixed > 93
    lines = (DEMO.parent / "broken.py").read_text().splitlines()
    (bypass,) = (number for number, text in enumerate(lines, 1) if ".forward(" in text)
    assert f"--> broken.py:{bypass}" in done.stderr
