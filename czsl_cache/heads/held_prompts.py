"""Text features that stay fixed for several steps, so that the steps share one pass through the text tower."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.autograd.graph import Node

from ..errors import UserError

PromptFeatures = dict[str, Tensor]
"""Tensors that depend on a head's weights and on no image, by name."""


class HeldPrompts:
    """Computes prompt features on first use, and accumulates the gradients of every step that reads them."""

    def __init__(self, encode_prompts: Callable[[], PromptFeatures]) -> None:
        self._encode_prompts = encode_prompts
        self._outputs: PromptFeatures = {}
        self._leaves: PromptFeatures = {}
        self._parameters: set[Tensor] | None = None

    @property
    def is_used(self) -> bool:
        return bool(self._outputs)

    def get_features(self) -> PromptFeatures:
        """Return the features as leaves of the autograd graph, at which a step's backward pass ends."""
        if not self.is_used:
            with torch.enable_grad():
                outputs = self._encode_prompts()
            if not (isinstance(outputs, dict) and all(isinstance(output, Tensor) for output in outputs.values())):
                raise UserError('`encode_prompts` must return a dictionary of tensors, such as {"attrs": attrs}.')
            self._outputs = outputs
            self._leaves = {name: x.detach().requires_grad_(x.requires_grad) for name, x in self._outputs.items()}
        return dict(self._leaves)

    def get_parameters(self) -> set[Tensor]:
        """Return the parameters on which the features depend. They must not change before `propagate_gradients`."""
        if self._parameters is None and self.is_used:
            self._parameters = _find_leaves(self._outputs.values())
        return self._parameters or set()

    def propagate_gradients(self, step_count: int) -> None:
        """Go back through the text tower, and leave each of its parameters with its mean gradient over the steps."""
        parameters = self.get_parameters() if step_count > 1 else set()
        gradients = {name: leaf.grad for name, leaf in self._leaves.items() if leaf.grad is not None}
        if gradients:
            torch.autograd.backward([self._outputs[name] for name in gradients], list(gradients.values()))
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad /= step_count


def _find_leaves(outputs: Iterable[Tensor]) -> set[Tensor]:
    """Return the tensors in which a backward pass from `outputs` accumulates gradients."""
    pending = [torch.autograd.graph.get_gradient_edge(output).node for output in outputs if output.requires_grad]
    visited: set[Node] = set(pending)
    while pending:
        for node, _ in pending.pop().next_functions:
            if node is not None and node not in visited:
                visited.add(node)
                pending.append(node)
    return {node.variable for node in visited if hasattr(node, "variable")}
