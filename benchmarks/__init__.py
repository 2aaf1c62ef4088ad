"""Benchmarks, grouped by the question that they answer. Each is run as `python -m benchmarks.GROUP.NAME`."""

from pathlib import Path

FOLDER = Path(__file__).resolve().parent
RESULTS = FOLDER / "results"
