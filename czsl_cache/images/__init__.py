"""Image files: finding, reading and decoding them, and their views. No module here imports torch."""
