"""Completing a user's table: filling its blank cells, listing rows to label, and applying reviewed labels."""
