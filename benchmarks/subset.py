"""Writes a benchmark with a random sample of its training images, and all of val and test."""

import os
import random
from pathlib import Path

import click
import torch

from czsl_cache.data.dataset import SPLITS, TEST, TRAIN, VAL
from czsl_cache.data.loading import load_dataset


@click.command(context_settings={"show_default": True})
@click.argument("source", type=click.Path(path_type=Path, file_okay=False, exists=True))
@click.argument("output_directory", type=click.Path(path_type=Path, file_okay=False))
@click.option("--count", default=2000, help="The number of training images.")
def main(source: Path, output_directory: Path, count: int) -> None:
    """SOURCE is a directory in the field's layout. OUTPUT_DIRECTORY links to its images and its lists of pairs."""
    dataset = load_dataset(str(source), source.parent)
    train_rows = random.Random(0).sample(dataset.get_rows(TRAIN).tolist(), count)
    records = []
    for row in [*train_rows, *dataset.get_rows(VAL), *dataset.get_rows(TEST)]:
        attr, obj = dataset.vocabulary.names(dataset.pair[row])
        records.append({"image": dataset.images[row], "attr": attr, "obj": obj, "set": SPLITS[dataset.split[row]]})
    output_directory.mkdir(parents=True)
    torch.save(records, output_directory / "metadata_compositional-split-natural.t7")
    for name in ("images", "compositional-split-natural"):
        os.symlink((source / name).resolve(), output_directory / name)


if __name__ == "__main__":
    main()
