"""Benchmarks of Gatelatch and its peers. docs/performance.md describes the method."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # For the `support` package.
