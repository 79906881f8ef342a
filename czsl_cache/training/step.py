"""Optimisation steps: eager, or on a GPU replayed from a captured graph that has matched eager steps.

The unit is a cycle: the steps that share one pass through the text tower or one update, or else a single step. No cycle
crosses the end of an epoch, so a checkpoint holds none of its state.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched
from typing import NamedTuple

import torch
from torch import Tensor

from ..heads import Batch
from ..heads.held_prompts import HeldPrompts
from ..runtime.graphs import capture_graph, supports_graphs
from ..runtime.logging import logger
from .optimizer import Adam
from .sources import TOTAL_LOSS, Model

WARMUP_CYCLE_COUNT = 3
MAX_REPLAY_ERROR = 0.02
"""Relative to the eager cycle's update. It allows for atomic additions, whose order varies, in half precision."""


class _Snapshot(NamedTuple):
    """A copy of everything that a cycle modifies."""

    tensors: dict[tuple[str, str], Tensor]
    rng_state: Tensor


class _Graph(NamedTuple):
    replay: Callable[[], None]
    batches: Sequence[Batch]
    """The tensors that `replay` reads."""

    def run_cycle(self, batches: Sequence[Batch]) -> None:
        for captured, batch in zip(self.batches, batches, strict=True):
            for destination, source in zip(_list_tensors(captured), _list_tensors(batch), strict=True):
                destination.copy_(source)
        self.replay()


class TrainStep:
    """Takes steps on batches of one shape, and sums their losses on the device."""

    def __init__(self, model: Model, capture: bool = True) -> None:
        self.model = model
        self.optimizer = Adam(model)
        self._cycle_length = 0
        self._full_cycle_count = 0
        self._device = model.head.context.device
        self.loss_sum = torch.zeros((), device=self._device)
        self.cycle_losses: dict[str, Tensor] = {}
        """The results of `Model.compute_losses` in each step of the last cycle, followed by zeros if it was short."""
        is_capturable = model.head.get_spec().capturable and model.source.capturable and supports_graphs(self._device)
        self._capture_stream = torch.Stream(self._device) if capture and is_capturable else None
        self._graph: _Graph | None = None

    @property
    def is_captured(self) -> bool:
        return self._graph is not None

    def __call__(self, *batches: Batch) -> None:
        """Take one cycle: a step on each of `batches`. One that is shorter than the first is always eager."""
        self._cycle_length = self._cycle_length or len(batches)
        if len(batches) != self._cycle_length:
            self._run_eager_cycle(batches)
            return
        self._full_cycle_count += 1
        if self._graph is not None:
            self._graph.run_cycle(batches)
        elif self._capture_stream is not None and self._full_cycle_count <= WARMUP_CYCLE_COUNT + 1:
            self._run_on_capture_stream(batches, self._capture_stream)
        else:
            self._run_eager_cycle(batches)

    def _run_eager_cycle(self, batches: Sequence[Batch]) -> None:
        """The parameters of the held prompts get only the cycle's last update, and all others get every one."""
        head = self.model.head
        held = HeldPrompts(head.encode_prompts)
        head.held_prompts = held
        for values in self.cycle_losses.values():
            values.zero_()
        updates = list(batched(enumerate(batches), head.settings.accumulation_steps))
        try:
            for update_number, steps in enumerate(updates, 1):
                for step_index, batch in steps:
                    self._accumulate_gradients(batch, step_index, len(steps))
                if update_number < len(updates):
                    self.optimizer.step(skipped=held.get_parameters())
            held.propagate_gradients(len(updates))
            self.optimizer.step()
        finally:
            head.held_prompts = None
        if self._full_cycle_count == 1 and len(batches) == self._cycle_length and len(updates) > 1 and not held.is_used:
            logger.warning("`text_interval` saves no time, because `loss` does not call `get_prompt_features`.")

    def _accumulate_gradients(self, batch: Batch, step_index: int, step_count: int) -> None:
        """Add the share of one of an update's `step_count` steps to the gradients, and record its losses."""
        losses = self.model.compute_losses(batch)
        loss = losses[TOTAL_LOSS]
        (loss / step_count if step_count > 1 else loss).backward()
        self.loss_sum += loss.detach()
        for name, value in losses.items():
            if name not in self.cycle_losses:
                self.cycle_losses[name] = torch.zeros(self._cycle_length, device=self._device)
            self.cycle_losses[name][step_index] = value.detach()

    def _run_on_capture_stream(self, batches: Sequence[Batch], stream: torch.Stream) -> None:
        """Take a warm-up cycle, or the cycle after them. Capture needs its kernels to have run on its stream."""
        main_stream = torch.accelerator.current_stream(self._device)
        stream.wait_stream(main_stream)
        with stream:
            if self._full_cycle_count <= WARMUP_CYCLE_COUNT:
                self._run_eager_cycle(batches)
            else:
                self._graph = self._run_cycle_and_capture(batches, stream)
        main_stream.wait_stream(stream)

    def _run_cycle_and_capture(self, batches: Sequence[Batch], stream: torch.Stream) -> _Graph | None:
        """Take an eager cycle. Return its graph if a replay from the same state gives the same update."""
        initial = self._take_snapshot()
        self._run_eager_cycle(batches)
        expected = self._take_snapshot()
        try:
            graph = _Graph(capture_graph(partial(self._run_eager_cycle, batches), stream), batches)
            self._restore_snapshot(initial)
            graph.replay()
            _check_replay(initial, expected, self._take_snapshot())
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            logger.info(f"The step is not replayed from a graph, so training continues eagerly: {reason}")
            return None
        finally:
            self.model.module.zero_grad()
            self._restore_snapshot(expected)
        return graph

    def _collect_state(self) -> dict[tuple[str, str], Tensor]:
        """Return the tensors that a cycle modifies, by the group in which they are compared and by name."""
        state = {("the loss", ""): self.loss_sum}
        state |= {("the loss", name): values for name, values in self.cycle_losses.items()}
        for name, parameter in self.model.module.named_parameters():
            state["the parameters", name] = parameter.detach()
        for name, buffer in self.model.module.named_buffers():
            state[f"the buffer `{name}`", name] = buffer
        for name, tensor in self.optimizer.state.items():
            state[f"the optimiser's `{name.partition('.')[0]}`", name] = tensor
        return state

    def _take_snapshot(self) -> _Snapshot:
        tensors = {key: tensor.clone() for key, tensor in self._collect_state().items()}
        return _Snapshot(tensors, torch.get_device_module(self._device).get_rng_state(self._device))

    @torch.no_grad()
    def _restore_snapshot(self, snapshot: _Snapshot) -> None:
        for key, tensor in self._collect_state().items():
            tensor.copy_(snapshot.tensors[key])
        torch.get_device_module(self._device).set_rng_state(snapshot.rng_state, self._device)


def _check_replay(initial: _Snapshot, expected: _Snapshot, actual: _Snapshot) -> None:
    """Raise `RuntimeError` unless `actual` is close to `expected`, relative to the update from `initial`.

    Parameters are compared together, since Adam amplifies the rounding noise of one whose gradient is nearly zero.
    """
    squared_updates: dict[str, float] = defaultdict(float)
    squared_errors: dict[str, float] = defaultdict(float)
    for key, expected_tensor in expected.tensors.items():
        group, _ = key
        squared_updates[group] += _compute_squared_distance(initial.tensors[key], expected_tensor)
        squared_errors[group] += _compute_squared_distance(actual.tensors[key], expected_tensor)
    for group, squared_error in squared_errors.items():
        if not squared_error <= MAX_REPLAY_ERROR**2 * squared_updates[group]:  # It also rejects NaN.
            raise RuntimeError(f"a replay and an eager step differ in {group}.")


def _compute_squared_distance(first: Tensor, second: Tensor) -> float:
    """Equal infinities, such as those of a mask, have distance 0."""
    differences = torch.where(first == second, 0, first.double() - second.double())
    return differences.square().sum().item()


def _list_tensors(batch: Batch) -> list[Tensor]:
    tensors = [*batch.features.values(), batch.attr, batch.obj, batch.pair, *batch.targets]
    return tensors if batch.rows is None else [*tensors, batch.rows]
