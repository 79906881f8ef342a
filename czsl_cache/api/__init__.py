"""The public functions, which the package exports and the command line calls."""
