"""The speed benchmarks. Each part yields the rows of a table, after its header."""
