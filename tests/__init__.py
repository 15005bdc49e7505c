"""The tests, in folders that mirror the packages, and the fuzzers and rigs that the benchmarks also use."""
