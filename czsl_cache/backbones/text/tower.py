"""CLIP's frozen text tower, saved in the store so that training needs neither the backbone nor a download."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...errors import UserError
from ...runtime.onednn import Activation
from ...storage.tensors import read_tensors
from ..blocks import FrozenLayerNorm, build_blocks
from .prompt_tree import PADDING, Branch, PromptTree, pad_prompts

TEXT_TOWER_FILE = "text.safetensors"
ACTIVATION_BYTES = 3.5e9
"""The activation memory of a tree. Branches that exceed it are recomputed in the backward pass."""
FLOAT32_SHARE = 0.7
"""Of that memory. In float32 both trees of a ULAO step can fill theirs, and a run must fit in 8 GB."""


@cache
def import_tokenizer_module() -> Any:
    """Return `open_clip.tokenizer`. Its file is loaded by path, because importing the package takes seconds."""
    package = importlib.util.find_spec("open_clip")
    assert package and package.origin
    spec = importlib.util.spec_from_file_location("tokenizer", Path(package.origin).with_name("tokenizer.py"))
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@cache
def _load_tokenizer() -> Any:
    return import_tokenizer_module().SimpleTokenizer()


def require_text_list(texts: Sequence[str]) -> Sequence[str]:
    """Raise `UserError` for one string, whose characters would each be encoded."""
    if isinstance(texts, str):
        raise UserError(f"The text tower takes a list of texts. Write [{texts[:40]!r}].")
    return texts


class TextTower:
    """Encodes prompt trees. It is not an `nn.Module`, so a head that holds it does not save or train it.

    It reads each weight on first use, since prediction often encodes no prompt.
    """

    def __init__(
        self, weights: Mapping[str, Tensor], config: Mapping[str, Any], device: torch.device, dtype: torch.dtype
    ) -> None:
        self.device = device
        self.dtype = dtype
        self._weights = weights
        self._head_count = config["text_cfg"].get("heads", 8)
        self._activation: Activation = "swish" if config["quick_gelu"] else "gelu"
        self.scale = float(weights["logit_scale"].exp())
        """The inverse of CLIP's temperature."""

    @classmethod
    def load(cls, store_directory: Path, device: torch.device, dtype: torch.dtype) -> "TextTower":
        weights, config = read_tensors(store_directory / TEXT_TOWER_FILE)
        return cls(weights, config, device, dtype)

    @cached_property
    def _blocks(self) -> nn.ModuleList:
        return build_blocks(self._weights, self._activation, self.device, self.dtype)

    @cached_property
    def _output_norm(self) -> FrozenLayerNorm:
        return FrozenLayerNorm(self._weights, "ln_final", self.device)

    @cached_property
    def _positions(self) -> Tensor:
        return self._weights["positional_embedding"].to(self.device)

    @cached_property
    def _projection(self) -> Tensor:
        return self._weights["text_projection"].to(self.device)

    @property
    def width(self) -> int:
        """The size of a token's vector."""
        return self._projection.shape[0]

    @property
    def dim(self) -> int:
        """The size of a text feature."""
        return self._projection.shape[1]

    @cached_property
    def end(self) -> int:
        """The ID of the end token."""
        return len(self._weights["token_embedding.weight"]) - 1

    @property
    def start(self) -> int:
        return self.end - 1

    @property
    def capacity(self) -> int:
        """The number of tokens whose activations fit in `ACTIVATION_BYTES`."""
        budget = ACTIVATION_BYTES * (FLOAT32_SHARE if self.dtype == torch.float32 else 1)
        # For each channel of a token, a block saves about 2 values in float32 and 11 in `dtype` for the backward pass.
        channel_bytes = 2 * torch.float32.itemsize + 11 * self.dtype.itemsize
        token_bytes = len(self._blocks) * self.width * channel_bytes
        return int(budget / token_bytes)

    def tokenize(self, text: str) -> list[int]:
        """Return the token IDs of `text`, without the start and end tokens."""
        return list(_load_tokenizer().encode(text))

    def embed(self, tokens: Sequence[int]) -> Tensor:
        """Return the embeddings [tokens, width] of token IDs."""
        return self._weights["token_embedding.weight"][list(tokens)].to(self.device)

    def word_vectors(self, words: Sequence[str]) -> Tensor:
        """Return the mean token embedding of each word or phrase."""
        return torch.stack([self.embed(tokens or [self.end]).mean(0) for tokens in self._tokenize_texts(words)])

    def encode_texts(self, texts: Sequence[str]) -> Tensor:
        """Return the unit features [texts, dim]. Raise `UserError` if a text exceeds the context."""
        return self.encode_tokens(self._tokenize_texts(texts))

    def _tokenize_texts(self, texts: Sequence[str]) -> list[list[int]]:
        return list(map(self.tokenize, require_text_list(texts)))

    def encode_tokens(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        """Return the unit features of fixed prompts, which are token IDs without the start and end tokens."""
        tree = PromptTree(self._complete_prompts(prompts), self.device)
        return self.encode(self._weights["token_embedding.weight"].to(self.device), tree)

    def encode_text_states(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return each token's final state [texts, tokens, width], and the mask [texts, tokens] of those that exist.

        A text's tokens include its start and end tokens. The states of the padding are 0.
        """
        prompts = self._complete_prompts(self._tokenize_texts(texts))
        table = self._weights["token_embedding.weight"].to(self.device)
        states = self.encode_states(table, PromptTree(prompts, self.device))
        return states, torch.from_numpy(prompts != PADDING).to(self.device)

    def _complete_prompts(self, prompts: Sequence[Sequence[int]]) -> np.ndarray:
        """Add the start token, the end token and padding. Raise `UserError` if a prompt exceeds the context."""
        if max(map(len, prompts)) + 2 > len(self._positions):
            text = _load_tokenizer().decode(max(prompts, key=len))
            limit = len(self._positions) - 2
            raise UserError(
                f"The prompt '{text[:80]}…' exceeds CLIP's token limit of {limit}. Shorten its text or labels."
            )
        return pad_prompts([[self.start, *prompt, self.end] for prompt in prompts])

    def encode(self, table: Tensor, tree: PromptTree) -> Tensor:
        """Return the unit features [prompts, dim] of a tree whose token vectors are the rows of `table`."""
        return self._encode_tree(table, tree, self._compute_features)

    def encode_states(self, table: Tensor, tree: PromptTree) -> Tensor:
        """Return the states [prompts, tokens, width] after the final norm, with 0 for padding."""
        return self._encode_tree(table, tree, self._compute_states)

    def project_states(self, states: Tensor) -> Tensor:
        """Map states to unit vectors of the joint space. That of a prompt's end token is the prompt's feature."""
        return F.normalize(states @ self._projection, dim=-1)

    def _encode_tree(
        self, table: Tensor, tree: PromptTree, encode_branch: Callable[[Tensor, Branch], Tensor]
    ) -> Tensor:
        outputs = None
        node_count = 0
        offset = 0
        for branch in tree.branches:
            x = table.index_select(0, branch.rows)
            node_count += len(branch)
            with torch.autocast(self.device.type, enabled=False):
                if x.requires_grad and node_count > self.capacity:
                    output = checkpoint(encode_branch, x, branch, use_reentrant=False, preserve_rng_state=False)
                else:
                    output = encode_branch(x, branch)
                if outputs is None:
                    outputs = output.new_empty(len(tree.order), *output.shape[1:])
                outputs.index_copy_(0, tree.order[offset : offset + len(output)], output)
            offset += len(output)
        assert outputs is not None
        return outputs

    def _compute_features(self, x: Tensor, branch: Branch) -> Tensor:
        return self.project_states(self._run_blocks(x, branch, branch.ends))

    def _compute_states(self, x: Tensor, branch: Branch) -> Tensor:
        padded = F.pad(self._run_blocks(x, branch, None), (0, 0, 0, 1))
        return F.embedding(branch.token_nodes, padded)

    def _run_blocks(self, x: Tensor, branch: Branch, output_nodes: Tensor | None) -> Tensor:
        """Return the normalised final states of `output_nodes`, or of all nodes."""
        x = x + self._positions[branch.depth]
        attend = partial(branch.attend, head_count=self._head_count)
        for depth, block in enumerate(self._blocks, 1):
            x = block(x, attend, output_nodes if depth == len(self._blocks) else None)
        states: Tensor = self._output_norm(x)
        return states
