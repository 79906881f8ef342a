"""A self-contained HTML page on runs and sweeps."""
