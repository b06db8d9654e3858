"""Benchmarks. `scripts/bench` starts them."""
