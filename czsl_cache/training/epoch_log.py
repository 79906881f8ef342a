"""Reporting an epoch: in the log, to TensorBoard and to the caller's callback."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..artifacts.records import EpochRecord
from ..artifacts.run import TENSORBOARD_DIRECTORY
from ..errors import UserError, format_parameter
from ..metrics.protocol import get_objective_name
from .loop import Callback

_OBJECTIVE_TITLES = {"tags": "tag accuracy", "auc": "AUC", "seen": "seen accuracy", "unseen": "unseen accuracy"}
_POSITION_NAMES = ("seed", "epoch", "seconds")


def format_epoch(record: EpochRecord, topk: int) -> str:
    """Return a line such as `epoch 2: loss 1.204 (attr 0.810, obj 0.394), val AUC 31.5, time 2.1 s`."""
    loss = f"loss {record['loss']:.3f}"
    if terms := record.get("terms"):
        loss += f" ({', '.join(f'{name} {value:.3f}' for name, value in terms.items())})"
    objective = get_objective_name(record["val"])
    title = _OBJECTIVE_TITLES[objective]
    if topk > 1 and objective != "tags":
        title = f"top-{topk} {title}"
    return (
        f"epoch {record['epoch']}: {loss}, val {title} {record['val'][objective]:.1f}, time {record['seconds']:.1f} s"
    )


def flatten_epoch(record: EpochRecord, seed: int) -> dict[str, float]:
    """Return the numbers that a callback gets. A metric that is undefined is omitted."""
    values = {"seed": seed, "epoch": record["epoch"], "seconds": record["seconds"], "loss": record["loss"]}
    values |= {f"loss/{name}": value for name, value in record.get("terms", {}).items()}
    return values | {f"val/{name}": value for name, value in record["val"].items() if value is not None}


@contextmanager
def open_tensorboard(run_directory: Path) -> Iterator[Callback]:
    """Yield a callback that writes the result of `flatten_epoch`."""
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise UserError(f"{format_parameter('tensorboard')} needs TensorBoard: pip install tensorboard") from error

    with SummaryWriter(run_directory / TENSORBOARD_DIRECTORY) as writer:

        def write_epoch(values: dict[str, float]) -> None:
            for name, value in values.items():
                if name not in _POSITION_NAMES:
                    writer.add_scalar(name, value, values["epoch"])

        yield write_epoch
