"""Recipes, and runs on disk."""
