"""A shop whose imported embeddings encode its true labels, with noise."""

import numpy as np
from helpers import write_rows

import czsl_cache

LABEL_NAMES = ("Type", "Colour", "Details")
SETTINGS = {"epochs": 3, "min_steps": 10, "batch_size": 64, "bottleneck": 16, "hidden": 32, "lr": 0.01}


class Shop:
    """Each product has two photos. They share `Type` and the multi-label `Details`, but not always `Colour`."""

    def __init__(self, row_count=800, noise=2.0):
        rng = np.random.default_rng(0)
        types = rng.integers(4, size=row_count // 2).repeat(2)
        colours = rng.integers(3, size=row_count)
        details = rng.integers(1, 4, size=row_count // 2).repeat(2)[:, None] & [1, 2] > 0
        codes = np.hstack([np.eye(4)[types], np.eye(3)[colours], details])
        self.pooled = codes @ rng.normal(size=(9, 32)) + noise * rng.normal(size=(row_count, 32))
        self.truth = [
            {
                "Photo": f"p{row:04}",
                "Product": f"product{row // 2}",
                "Type": f"type{types[row]}",
                "Colour": f"colour{colours[row]}",
                "Details": "|".join(f"d{index}" for index in np.flatnonzero(details[row])),
            }
            for row in range(row_count)
        ]
        self.by_id = {row["Photo"]: row for row in self.truth}

    def hide_labels(self, label_count):
        blanks = dict.fromkeys(LABEL_NAMES, "")
        return [dict(row) if index < label_count else row | blanks for index, row in enumerate(self.truth)]

    def describe_table(self, path, names=LABEL_NAMES, **arguments):
        """Write `dataset.toml` for the table at `path`, and import its embeddings."""
        arguments = {"image_column": "Photo", "group_column": "Product", "overwrite": True} | arguments
        czsl_cache.init_data(path, obj_column=names[0], attr_columns=names[1:], **arguments)
        np.savez("embeddings.npz", image=list(self.by_id), pooled=self.pooled.astype(np.float32))
        czsl_cache.import_embeddings("embeddings.npz", "dataset.toml", "custom")

    def prepare_run(self, rows, names=LABEL_NAMES, out="run"):
        self.describe_table(write_rows("table.csv", rows), names)
        return train_run(out=out)


def train_run(data="dataset.toml", **arguments):
    return czsl_cache.train("best", data, "custom", **({"settings": SETTINGS} | arguments))
