"""Finding wrong labels, and searching cached images."""
