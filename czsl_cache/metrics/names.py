"""The splits and the worlds that are scored. The command line imports them at start-up, so this needs no NumPy."""

SCORED_SPLITS = ("val", "test")
WORLDS = ("closed", "open")
