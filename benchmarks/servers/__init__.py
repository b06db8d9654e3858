"""One server for each implementation. Each defines only what $BENCH_SETUP names."""
