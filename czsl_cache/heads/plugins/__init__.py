"""Heads that users define in their own files, scripts and notebooks."""
