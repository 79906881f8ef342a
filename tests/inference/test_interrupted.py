"""An interrupted `predict --out` leaves whole rows in a visible file, and counts them correctly."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, read_rows, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def start_predict(folders, get_trained_run, dataset_directory):
    """Return a function that starts the command, after the Python statements `prelude`."""

    def start_command(prelude, repetition_count):
        arguments = ["predict", get_trained_run("zeroshot")["run"], *[dataset_directory / "images"] * repetition_count]
        code = f"{prelude}\nfrom czsl_cache.cli.scripts import run_czsl\nrun_czsl()"
        command = [sys.executable, "-B", "-c", code, *arguments, "--tag-novel", "--out", "tags.csv"]
        return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})

    return start_command


def assert_count_is_true(process):
    _, message = process.communicate(timeout=120)
    assert process.returncode == 1, message
    image_count = int(re.search(r"tags.partial.csv has the rows of ([\d,]+)", message)[1].replace(",", ""))
    rows = read_rows("tags.partial.csv")
    assert len(rows) == 3 * image_count and all(row["novelty"] for row in rows)
    assert Path("tags.partial.csv").read_bytes().endswith(b"\r\n")
    assert [path.name for path in Path().iterdir() if path.is_file()] == ["tags.partial.csv"]


def test_a_file_size_limit(start_predict):
    assert_count_is_true(start_predict("import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))", 2))


def test_sigterm(start_predict):
    process = start_predict("", 1000)
    path = Path("tags.partial.csv")
    wait_until(lambda: path.exists() and path.stat().st_size > 5000)
    process.send_signal(signal.SIGTERM)
    assert_count_is_true(process)
