"""Scoring a head on a data set."""
