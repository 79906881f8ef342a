"""The same work in two checkouts of the project, such as this one and a release. Each uses its own defaults."""

import io
import os
import subprocess
import sys
import tarfile
import time
from pathlib import Path
from typing import Self

ROOT = Path(__file__).parents[1]
RELEASE_COMMIT = "65d74ae"

_PREPARE_FEATURES = """
import sys
from pathlib import Path
from benchmarks import synthetic
from czsl_cache.cache.store import Store

directory = Path(sys.argv[1])
if not directory.exists():
    Store.create_for_backbone(directory / "cache", synthetic.create_random_clip(directory.name))
synthetic.prepare_features(directory, sys.argv[2], "ulao")
"""
_MEASURE_STEPS = """
import sys
from pathlib import Path
from benchmarks import measurements

timing = measurements.measure_step(Path(sys.argv[1]), sys.argv[2], "ulao", {})
print(timing.seconds * timing.step_count)
"""


class Checkout:
    """A source tree that runs in this interpreter's environment, and a directory for the files that it writes."""

    def __init__(self, source_directory: Path, work_directory: Path) -> None:
        self._source_directory = source_directory
        self._work_directory = work_directory

    @classmethod
    def unpack_release(cls, directory: Path) -> Self:
        archive = subprocess.check_output(["git", "archive", RELEASE_COMMIT], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(directory / "source", filter="data")
        return cls(directory / "source", directory)

    def prepare_features(self, model: str, data: str) -> Path:
        """Write random labels and the features of ULAO's default recipe. Return the directory that has them."""
        directory = self._work_directory / model
        self._run_python(directory, "-c", _PREPARE_FEATURES, str(directory), data)
        return directory

    def measure_run(self, model: str, data: str) -> float:
        """Return the seconds of `czsl train --head ulao`."""
        directory = self.prepare_features(model, data)
        return self._time_command(directory, "train", "--head", "ulao", "--data", str(directory / data))

    def measure_epoch_steps(self, model: str, data: str) -> float:
        """Return the seconds of an epoch's steps, extrapolated from a few."""
        directory = self.prepare_features(model, data)
        return float(self._run_python(directory, "-c", _MEASURE_STEPS, str(directory), data))

    def measure_demo(self) -> float:
        """Return the seconds of the commands of `make demo`, from an empty cache."""
        recipe = subprocess.check_output(
            ["make", "--dry-run", "--assume-old=install", "BIN=", "demo"], cwd=self._source_directory, text=True
        )
        commands = [line.split()[1:] for line in recipe.splitlines() if line.startswith("/czsl ")]
        return sum(self._time_command(self._work_directory / "demo", *arguments) for arguments in commands)

    def _time_command(self, directory: Path, *arguments: str) -> float:
        start = time.perf_counter()
        self._run_python(directory, "-m", "czsl_cache", *arguments)
        return time.perf_counter() - start

    def _run_python(self, directory: Path, *arguments: str) -> str:
        """The working directory comes first in `sys.path`, so its package takes precedence over the installed one."""
        environment = os.environ | {f"CZSL_{name.upper()}": str(directory / name) for name in ("data", "cache", "runs")}
        command = [sys.executable, *arguments]
        return subprocess.check_output(command, cwd=self._source_directory, env=environment, text=True)
