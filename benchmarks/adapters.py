"""Times a LoRA step of our tower beside peft on the library's own model, in the same precision."""

import copy
from collections.abc import Callable, Iterable

import click
import numpy as np
import torch
from torch import Tensor, nn

from czsl_cache.backbones.registry import load_backbone
from czsl_cache.backbones.tower import get_blocks
from czsl_cache.backbones.trainable import TrainableTower
from czsl_cache.cli import options
from czsl_cache.cli.output import print_result
from czsl_cache.display.rendering import Table
from czsl_cache.runtime.device import autocast, get_dtype_name, retain_freed_memory, select_device, select_dtype

from .measurements import measure_seconds

RANK = 8
ROUND_COUNT = 7


def add_peft_adapters(network: nn.Module) -> nn.Module:
    """Return a copy of a transformer with peft's LoRA on each linear layer of its blocks.

    open_clip's queries, keys and values have no such layer, so there peft has fewer adapters than we do.
    """
    from peft import LoraConfig, inject_adapter_in_model

    network = copy.deepcopy(network)
    block_modules = set(get_blocks(network).modules())
    layers = [name for name, m in network.named_modules() if isinstance(m, nn.Linear) and m in block_modules]
    config = LoraConfig(r=RANK, lora_alpha=RANK, target_modules=layers)
    adapted: nn.Module = inject_adapter_in_model(config, network)
    return adapted


def create_step(encode_images: Callable[[], Tensor], parameters: Iterable[Tensor]) -> Callable[[], None]:
    optimizer = torch.optim.Adam([parameter for parameter in parameters if parameter.requires_grad], fused=True)

    def take_step() -> None:
        encode_images().float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    take_step()  # The first step packs weights and selects kernels.
    return take_step


def measure_backbone(name: str, batch_size: int, precision: str) -> dict[str, object]:
    device = select_device()
    dtype = select_dtype(device, precision, gradients=True)
    backbone = load_backbone(name)
    images = torch.randn(batch_size, 3, *backbone.preprocess.shape, device=device)
    network = add_peft_adapters(backbone.create_tower().network).to(device)

    def encode_with_peft() -> Tensor:
        with autocast(device, dtype):
            pooled: Tensor = network(images)
        return pooled

    tower = TrainableTower(backbone.create_tower(), "lora", 0, RANK, device, dtype)
    steps = [
        create_step(lambda: tower(images)["pooled"], tower.parameters.values()),
        create_step(encode_with_peft, network.parameters()),
    ]
    # They alternate, so that a shared machine's changing speed affects both.
    durations = [[measure_seconds(step, min_seconds=0, warmup_count=0) for step in steps] for _ in range(ROUND_COUNT)]
    seconds, peft_seconds = np.median(durations, axis=0).tolist()
    return {
        "backbone": name,
        "precision": get_dtype_name(dtype),
        "ours, s": round(seconds, 3),
        "peft, s": round(peft_seconds, 3),
        "gain": round(peft_seconds / seconds, 2),
    }


@click.command(context_settings={"show_default": True})
@click.argument("backbones", nargs=-1, required=True)
@click.option("--batch-size", default=32, help="Images in a step.")
@click.option("--precision", default="auto", help="Of the matrix products.")
@options.json
def main(backbones: tuple[str, ...], batch_size: int, precision: str, as_json: bool) -> None:
    """BACKBONES are vision transformers."""
    retain_freed_memory()
    results = [measure_backbone(name, batch_size, precision) for name in backbones]
    print_result(results, as_json, Table(list(results[0]), [list(result.values()) for result in results]))


if __name__ == "__main__":
    main()
