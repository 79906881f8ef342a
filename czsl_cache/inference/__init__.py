"""Labelling new images."""
