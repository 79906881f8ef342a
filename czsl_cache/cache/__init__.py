"""The feature cache: immutable HDF5 shards whose rows are keyed by image content."""
