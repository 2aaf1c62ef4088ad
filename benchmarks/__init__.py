"""Benchmarks. Each is run as `python -m benchmarks.<name>`."""
