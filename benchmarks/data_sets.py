"""Finding the data sets that are not in this repository."""

import os
import sys
from pathlib import Path


def data_set(path: str) -> Path:
    """A folder or a file under TORCHGAUGE_DATA. Where it is absent, the benchmark ends and says why."""
    found = Path(os.environ.get("TORCHGAUGE_DATA") or Path(__file__).parents[2] / "shared", path)
    if not found.exists():
        sys.exit(f"skipped: {path} is absent; set TORCHGAUGE_DATA to the folder that holds it")
    return found
