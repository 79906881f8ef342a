"""Measures serving with our checkpoint reader and our fused CLIP network, against the libraries' own."""

from pathlib import Path
from typing import Any
from unittest.mock import patch

import click

from czsl_cache.cli import options
from czsl_cache.cli.output import print_result
from czsl_cache.display.rendering import Table

from .serving import call_in_process, list_image_paths, measure_runtime

VARIANTS = ("ours", "safetensors' reader", "open_clip's network")


def measure_variant(variant: str, run: Path, paths: list[str]) -> dict[str, float]:
    """Run it in a new process. The start time excludes the import of torch."""
    from safetensors import safe_open

    from czsl_cache.backbones import restoring
    from czsl_cache.backbones.checkpoint import Checkpoint
    from czsl_cache.storage.tensors import compute_tensors_digest

    class MappedCheckpoint(Checkpoint):
        def __init__(self, path: Path) -> None:
            super().__init__(path)
            self._file = safe_open(path, "pt")

        def read_tensor(self, name: str, memory_map: bool = False) -> Any:
            return self._file.get_tensor(name).float()

        def compute_digest(self) -> str:
            return compute_tensors_digest(restoring.LazyStateDict(self, ""))

    if variant == "safetensors' reader":
        patch.object(restoring, "Checkpoint", MappedCheckpoint).start()
    elif variant == "open_clip's network":
        for module in ("clip", "restoring"):
            patch(f"czsl_cache.backbones.{module}.has_standard_image_tower", return_value=False).start()
    measurements, _ = measure_runtime("torch", run, paths)
    return measurements


@click.command(context_settings={"show_default": True})
@click.argument("run", type=click.Path(path_type=Path, file_okay=False))
@click.option("--count", default=96, help="The number of val images. No label is read.")
@options.json
def main(run: Path, count: int, as_json: bool) -> None:
    """RUN is a run on one of the original CLIP models."""
    paths = list_image_paths(run, "val", count)
    results = {variant: call_in_process(measure_variant, variant, run, paths) for variant in VARIANTS}
    rows = [[variant, *(f"{value:.3g}" for value in values.values())] for variant, values in results.items()]
    print_result(results, as_json, Table(["variant", *results["ours"]], rows))


if __name__ == "__main__":
    main()
