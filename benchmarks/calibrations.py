"""Measures each of a run's two calibrations by the other's objective."""

from pathlib import Path

import click
import numpy as np

from czsl_cache.artifacts.run import load_finished_runs
from czsl_cache.cli import options
from czsl_cache.cli.output import print_result
from czsl_cache.display.rendering import Table
from czsl_cache.metrics.outcomes import Outcomes
from czsl_cache.metrics.protocol import Margins, compute_harmonic_means
from czsl_cache.tagging.model import TagModel


def measure_bias(outcomes: Outcomes, bias: float) -> dict[str, float]:
    """Return the top pair's accuracy over all images, and the harmonic mean of its seen and unseen accuracy."""
    is_correct = outcomes.predict_pairs(bias)[:, 0] == outcomes.truth
    seen, unseen = Margins.from_outcomes(outcomes).compute_accuracies(np.array(bias))
    return {"bias": bias, "accuracy": 100 * is_correct.mean(), "hm": 100 * float(compute_harmonic_means(seen, unseen))}


@click.command()
@click.argument("directory", type=click.Path(path_type=Path, file_okay=False), metavar="RUN")
@options.json
def main(directory: Path, as_json: bool) -> None:
    """Print the open-world figures on val of a run whose scores are logarithmic."""
    run = load_finished_runs(directory)[0]
    model = TagModel.read(run)
    outcomes = run.load_outcomes("val", "open")
    results = {
        "pairs": measure_bias(outcomes, model.pair_calibration.bias),
        "columns": measure_bias(outcomes, model.column_calibration.bias),
    }
    rows = [[name, *(f"{value:.1f}" for value in values.values())] for name, values in results.items()]
    print_result(results, as_json, Table(["calibration", *results["pairs"]], rows))


if __name__ == "__main__":
    main()
