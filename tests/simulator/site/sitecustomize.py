"""Enables the simulator in a new interpreter, such as a sweep's worker, that has this directory in `PYTHONPATH`."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))

from simulator import enable_simulator

context = enable_simulator()
context.__enter__()
