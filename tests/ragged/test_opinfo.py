"""Every operator in torch's own database, on pooled and on unequal batches."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


def test_each_operator_is_right_or_raises():
    pytest.importorskip("expecttest", reason="torch's operator database needs expecttest")
    script = Path(__file__).with_name("opinfo_sweep.py")
    done = subprocess.run([sys.executable, script, "2", "0"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    counts = {name: int(count) for name, count in re.findall(r"^(\w+ \w+) (\d+)$", done.stdout, re.MULTILINE)}
    # Raising is allowed, so make sure that it is not what happens as a rule.
    assert counts["pooled right"] > max(600, 20 * counts.get("pooled raised", 0))
    assert counts["unequal right"] > max(200, counts["unequal raised"])
