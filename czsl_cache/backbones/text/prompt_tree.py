"""Prompts as a tree of tokens, in which a shared prefix is encoded once.

In a causal tower a token depends only on the tokens before it, so prompts with a common prefix share its
keys and values exactly. The tree's nodes are ordered depth first and partitioned into blocks. In that
order, every ancestor that lies before a block is an ancestor of the block's first node. A block therefore
attends to itself and to a short path, and a layer is a single batched attention for a tree of any shape.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

BLOCK_SIZE = 32
PADDING = -1


def pad_prompts(prompts: Sequence[Sequence[int]]) -> np.ndarray:
    padded = np.full((len(prompts), max(map(len, prompts))), PADDING)
    for row, prompt in zip(padded, prompts, strict=True):
        row[: len(prompt)] = prompt
    return padded


def join_prompts(*parts: int | np.ndarray) -> np.ndarray:
    """Return prompts from their tokens in order. Each of `parts` is a row index, or an array of row indices."""
    return np.stack(np.broadcast_arrays(*parts), axis=-1).reshape(-1, len(parts))


def _find_new_nodes(prompts: np.ndarray) -> np.ndarray:
    """Return a mask of the tokens of sorted `prompts` that are not in a prefix shared with the previous prompt."""
    differs = np.ones(prompts.shape, bool)
    differs[1:] = np.logical_or.accumulate(prompts[1:] != prompts[:-1], axis=1)
    return differs & (prompts != PADDING)


class Branch:
    """Sorted prompts that are encoded in a single pass."""

    def __init__(self, prompts: np.ndarray, device: torch.device) -> None:
        is_new = _find_new_nodes(prompts)
        is_token = prompts != PADDING
        node = np.maximum.accumulate(np.where(is_new, is_new.cumsum().reshape(is_new.shape) - 1, PADDING), axis=0)
        ends = node[np.arange(len(node)), is_token.sum(1) - 1]

        row, depth = np.nonzero(is_new)
        row, depth = (np.pad(values, (0, -len(row) % BLOCK_SIZE), "edge") for values in (row, depth))
        paths = np.where(np.arange(node.shape[1]) <= depth[:, None], node[row], PADDING)
        paths = paths.reshape(-1, BLOCK_SIZE, node.shape[1])
        block_nodes = np.arange(len(row)).reshape(-1, BLOCK_SIZE)
        ancestors = paths[:, 0, : max(depth[::BLOCK_SIZE].max(), 1)]
        ancestors = np.where(ancestors < block_nodes[:, :1], ancestors, PADDING)
        context = np.concatenate([ancestors, block_nodes], axis=1)
        visible = (paths[..., None] == context[:, None, None]).any(2) & (context != PADDING)[:, None]
        mask = np.where(visible, np.float32(0), np.float32(-np.inf))

        self.rows, self.depth, self.ends, self.context, self.mask = (
            torch.from_numpy(values).to(device)
            for values in (prompts[row, depth], depth, ends, context.clip(0).ravel(), mask[:, None])
        )

    def __len__(self) -> int:
        return len(self.rows)

    def attend(self, qkv: Tensor, head_count: int) -> Tensor:
        """Return each node's attention over its path: [nodes, 3 × width] to [nodes, width]."""
        width = qkv.shape[1] // 3
        count = len(self.mask)
        query, keys_and_values = qkv.split([width, 2 * width], dim=1)
        query = query.view(count, BLOCK_SIZE, head_count, -1).transpose(1, 2)
        keys_and_values = keys_and_values.index_select(0, self.context).view(
            count, -1, 2, head_count, width // head_count
        )
        key, value = (part.transpose(1, 2) for part in keys_and_values.unbind(2))
        # At these sizes, explicit products are several times as fast as torch's fused attention.
        logits = torch.add(self.mask.to(qkv.dtype), query @ key.mT, alpha=key.shape[-1] ** -0.5)
        attended = logits.softmax(-1) @ value
        return attended.transpose(1, 2).reshape(-1, width)


class PromptTree:
    """The plan for encoding a fixed list of prompts, whose token vectors may change at every step.

    A prompt is a row of indices, padded with PADDING, into a table of token vectors.
    """

    def __init__(self, prompts: np.ndarray, device: torch.device) -> None:
        order = np.lexsort(prompts.T[::-1])
        prompts = prompts[order]
        node_counts = _find_new_nodes(prompts).sum(1).cumsum()
        # Branches of similar size: small enough for a CPU's caches, or to recompute in about 2 GB on a GPU.
        count = -(-int(node_counts[-1]) // (1536 if device.type == "cpu" else 8192))
        boundaries = np.searchsorted(node_counts, np.arange(1, count) * node_counts[-1] / count)
        self.branches = [Branch(part, device) for part in np.split(prompts, boundaries) if len(part)]
        self.order = torch.from_numpy(order).to(device)
