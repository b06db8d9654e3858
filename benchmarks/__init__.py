"""Benchmarks, the soak and the fuzzers. `scripts/bench` starts them."""
