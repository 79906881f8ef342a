"""Frozen networks that map images to features."""
