"""Metrics from scores. This package does not import torch."""
