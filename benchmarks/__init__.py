"""Runnable studies: `python -m benchmarks.NAME --help`."""
