"""A simulated accelerator, `sim`, with two devices. It computes with the CPU's kernels and enforces CUDA's rules.

| module | what it rejects |
| --- | --- |
| `tensors` | An operation on tensors from two devices. |
| `streams` | An access that is not ordered after another stream's, and memory that is freed under such an access. |
| `transfers` | A pinned buffer that is modified before its copy has finished. A download is NaN until then. |
| `graphs` | A host read in a captured step, and a replay that reads freed memory. |

Nothing is asynchronous: work counts as unfinished until the host or a stream waits for it.
"""

from .backend import enable_simulator, register_backend
from .faults import SimulatorError, take_faults
from .streams import DEVICE_TYPE

__all__ = ["DEVICE_TYPE", "SimulatorError", "enable_simulator", "register_backend", "take_faults"]
