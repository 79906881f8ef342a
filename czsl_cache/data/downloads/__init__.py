"""Downloading and unpacking the benchmarks."""
