"""Adam with optional weight averaging."""

from collections import defaultdict
from collections.abc import Container, Mapping

import torch
from torch import Tensor
from torch.optim.adam import adam

from ..runtime.graphs import supports_graphs
from .sources import Model


class Adam:
    """torch's functional fused Adam over a model's parameters.

    The `torch.optim` classes import the compiler, which doubles start-up time. Here the state is a flat
    dictionary for safetensors, and on a GPU the learning rates are tensors that a graph can read.
    """

    def __init__(self, model: Model) -> None:
        head = model.head
        device = model.head.context.device
        self._weight_decay = head.settings.weight_decay
        self._max_norm = head.settings.grad_clip_norm
        self._decoupled_decay = head.get_spec().decoupled_decay
        self._groups: dict[float, dict[str, Tensor]] = defaultdict(dict)
        self.state = {"steps": torch.zeros((), device=device)}
        for name, parameter, learning_rate in model.iterate_parameters():
            if parameter.requires_grad:
                self._groups[learning_rate][name] = parameter
                self.state |= {f"{moment}.{name}": torch.zeros_like(parameter) for moment in ("mean", "square")}
                self.state[f"updates.{name}"] = torch.zeros((), device=device)
        self._averaged = dict(model.module.named_parameters()) if head.settings.average else {}
        self.state |= {f"average.{name}": value.detach().clone() for name, value in self._averaged.items()}
        self._factor = torch.ones((), device=device) if supports_graphs(device) else 1.0

    def scale_learning_rates(self, factor: float) -> None:
        if isinstance(self._factor, Tensor):
            self._factor.fill_(factor)
        else:
            self._factor = factor

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state.items():
            is_migrated = name.startswith("updates.") and name not in state  # Format 2 has one count for all.
            tensor.copy_(state["steps" if is_migrated else name])

    @torch.no_grad()
    def step(self, skipped: Container[Tensor] = frozenset()) -> None:
        """Apply the gradients, then release them. The `skipped` parameters keep their values and their gradients."""
        if self._max_norm:
            parameters = [p for group in self._groups.values() for p in group.values() if p not in skipped]
            torch.nn.utils.clip_grad_norm_(parameters, self._max_norm)
        for learning_rate, all_parameters in self._groups.items():
            group = {name: parameter for name, parameter in all_parameters.items() if parameter not in skipped}
            if gradients := {name: p.grad for name, p in group.items() if p.grad is not None}:
                adam(
                    [group[name] for name in gradients],
                    list(gradients.values()),
                    [self.state[f"mean.{name}"] for name in gradients],
                    [self.state[f"square.{name}"] for name in gradients],
                    [],
                    [self.state[f"updates.{name}"] for name in gradients],
                    fused=True,
                    decoupled_weight_decay=self._decoupled_decay,
                    lr=learning_rate * self._factor,
                    beta1=0.9,
                    beta2=0.999,
                    weight_decay=self._weight_decay,
                    eps=1e-8,
                    amsgrad=False,
                    maximize=False,
                )
            for parameter in group.values():
                parameter.grad = None
        self.state["steps"] += 1
        for name, parameter in self._averaged.items():
            self.state[f"average.{name}"].lerp_(parameter, 1 / self.state["steps"])

    @torch.no_grad()
    def swap_average(self) -> None:
        """Exchange the weights with their mean over the steps, if that is kept. A second call restores them."""
        for name, parameter in self._averaged.items():
            current = parameter.clone()
            parameter.copy_(self.state[f"average.{name}"])
            self.state[f"average.{name}"].copy_(current)
