"""Timings and their baselines. Run them with `make bench`."""
