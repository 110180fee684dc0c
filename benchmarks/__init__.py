"""The evidence for the library: `python -m benchmarks --help`."""
