"""Prompts as a tree of tokens, in which a shared prefix is encoded once.

In a causal tower a token depends only on the tokens before it, so prompts with a common prefix share its
keys and values exactly. The tree's nodes are ordered depth first and partitioned into blocks. In that
order, every ancestor that lies before a block is an ancestor of the block's first node. A block therefore
attends to itself and to a short path, and a layer is a single batched attention for a tree of any shape.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

BLOCK_SIZE = 32
PADDING = -1
_CPU_BRANCH_NODES = 1536
_GPU_BRANCH_NODES = 8192
"""The size of a branch: small enough for a CPU's caches, or to recompute in about 2 GB on a GPU."""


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


def _number_nodes(is_new: np.ndarray) -> np.ndarray:
    """Return each token's node index. A token in a shared prefix has the node of the previous prompt's token."""
    new_nodes = is_new.cumsum().reshape(is_new.shape) - 1
    return np.maximum.accumulate(np.where(is_new, new_nodes, PADDING), axis=0)


def _plan_attention(paths: np.ndarray, depth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes that each block attends to [blocks, context], and the mask [blocks, BLOCK_SIZE, context].

    `paths` [nodes, tokens] has the nodes from the root to each node, padded with PADDING.
    """
    block_paths = paths.reshape(-1, BLOCK_SIZE, paths.shape[1])
    block_nodes = np.arange(len(paths)).reshape(-1, BLOCK_SIZE)
    ancestor_count = max(depth[::BLOCK_SIZE].max(), 1)
    ancestors = block_paths[:, 0, :ancestor_count]
    ancestors = np.where(ancestors < block_nodes[:, :1], ancestors, PADDING)
    context = np.concatenate([ancestors, block_nodes], axis=1)

    is_on_path = (block_paths[..., None] == context[:, None, None]).any(2)
    is_visible = is_on_path & (context != PADDING)[:, None]
    return context, np.where(is_visible, np.float32(0), np.float32(-np.inf))


class Branch:
    """Sorted prompts that are encoded in a single pass."""

    def __init__(self, prompts: np.ndarray, device: torch.device) -> None:
        is_new = _find_new_nodes(prompts)
        node = _number_nodes(is_new)
        lengths = (prompts != PADDING).sum(1)
        ends = node[np.arange(len(node)), lengths - 1]

        row, depth = np.nonzero(is_new)
        padding = (0, -len(row) % BLOCK_SIZE)
        row = np.pad(row, padding, "edge")
        depth = np.pad(depth, padding, "edge")
        paths = np.where(np.arange(node.shape[1]) <= depth[:, None], node[row], PADDING)
        context, mask = _plan_attention(paths, depth)

        self.rows = torch.from_numpy(prompts[row, depth]).to(device)
        self.depth = torch.from_numpy(depth).to(device)
        self.ends = torch.from_numpy(ends).to(device)
        self.context = torch.from_numpy(context.clip(0).ravel()).to(device)
        self.mask = torch.from_numpy(mask[:, None]).to(device)
        self._token_nodes = np.where(prompts == PADDING, len(row), node)

    @cached_property
    def token_nodes(self) -> Tensor:
        """The node of each token [prompts, tokens]. Padding has the index after the last node."""
        return torch.from_numpy(self._token_nodes).to(self.rows.device)

    def __len__(self) -> int:
        return len(self.rows)

    def attend(self, qkv: Tensor, head_count: int) -> Tensor:
        """Return each node's attention over its path: [nodes, 3 × width] to [nodes, width]."""
        width = qkv.shape[1] // 3
        block_count = len(self.mask)
        query, keys_and_values = qkv.split([width, 2 * width], dim=1)
        query = query.view(block_count, BLOCK_SIZE, head_count, -1).transpose(1, 2)
        keys_and_values = keys_and_values.index_select(0, self.context)
        key, value = keys_and_values.view(block_count, -1, 2, head_count, width // head_count).unbind(2)
        key = key.transpose(1, 2)
        value = value.transpose(1, 2)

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
        node_count = int(node_counts[-1])
        branch_size = _CPU_BRANCH_NODES if device.type == "cpu" else _GPU_BRANCH_NODES
        branch_count = math.ceil(node_count / branch_size)
        boundaries = np.searchsorted(node_counts, np.arange(1, branch_count) * node_count / branch_count)
        self.branches = [Branch(part, device) for part in np.split(prompts, boundaries) if len(part)]
        self.order = torch.from_numpy(order).to(device)
