"""The installed commands, each in a separate process."""

import json
import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest


def run_installed(name, *arguments, **environment):
    executable = Path(sysconfig.get_path("scripts"), name)
    return subprocess.run(
        [executable, *map(str, arguments)], capture_output=True, text=True, timeout=300, env=os.environ | environment
    )


@pytest.mark.slow
def test_extract_writes_only_its_progress_to_standard_error(folders, dataset_directory, tiny_backbone):
    arguments = ["--data", dataset_directory, "--backbone", tiny_backbone, "--for", "zeroshot"]
    process = run_installed("czsl", "extract", *arguments, "--precision", "float32", "--json")
    assert re.fullmatch(r"toy, .+: up to 96 of 96 images to encode, .+\n", process.stderr), process.stderr
    assert (process.returncode, json.loads(process.stdout)[0]["encoded"]) == (0, 96)


@pytest.mark.slow
def test_predict_writes_nothing_to_standard_error(folders, get_trained_run, dataset_directory):
    process = run_installed(
        "czsl", "predict", get_trained_run("zeroshot")["run"], dataset_directory / "images/000.png", "--json"
    )
    assert (process.returncode, process.stderr) == (0, "")
    assert len(json.loads(process.stdout)[0]["predictions"]) == 3


def test_a_usage_error_is_one_line_with_status_2(folders):
    process = run_installed("czsl-train", "--backbone", "a", "--backbone", "b")
    assert (process.returncode, process.stderr) == (2, "Error: --backbone takes one value, but got 'a' and 'b'.\n")


@pytest.mark.slow
@pytest.mark.parametrize("environment, expected", [({}, "PASSIVE"), ({"OMP_WAIT_POLICY": "active"}, "ACTIVE")])
@pytest.mark.skipif(sys.platform != "linux", reason="reads the settings of GNU OpenMP")
def test_idle_threads_sleep_unless_the_user_has_set_a_policy(monkeypatch, environment, expected):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    process = run_installed("czsl", "settings", "csp", OMP_DISPLAY_ENV="verbose", **environment)
    spin_counts = set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", process.stderr))
    assert f"OMP_WAIT_POLICY = '{expected}'" in process.stderr
    assert (spin_counts == {"0"}) == (expected == "PASSIVE")


def test_exit_handlers_run_and_buffered_output_is_flushed():
    script = """
import atexit, click
from czsl_cache.cli.scripts import run_czsl

@click.command()
def register_handler():
    atexit.register(print, "handler output")
    return 3

run_czsl(register_handler)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (process.returncode, process.stdout, process.stderr) == (3, "handler output\n", "")


def test_a_program_that_calls_main_keeps_its_own_exit_status():
    script = """
import contextlib, sys
from czsl_cache.cli import main

with contextlib.suppress(SystemExit):
    main()
sys.exit(7)
"""
    process = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True, timeout=60)
    assert process.returncode == 7


@pytest.mark.parametrize("command", ["--help", "runs --out runs.csv", "cache list", "compare {run}"])
def test_a_summary_command_imports_neither_torch_nor_pydantic(folders, get_trained_run, command):
    arguments = [word.format(run=get_trained_run("zeroshot")["run"]) for word in command.split()]
    process = run_installed("czsl", *arguments, PYTHONPROFILEIMPORTTIME="1")
    modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert process.returncode == 0 and "click" in modules and modules.isdisjoint({"torch", "pydantic"})
