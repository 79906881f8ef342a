"""Data sets: labels, splits and image files."""
