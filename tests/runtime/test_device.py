"""GPUs that torch cannot use, and older releases of torch."""

import warnings
from pathlib import Path

import pytest
import torch

import czsl_cache
from czsl_cache.runtime.device import select_dtype


def test_a_gpu_without_kernels_gets_a_single_line_error(accelerator, cli, dataset_directory, monkeypatch, recwarn):
    def launch_kernel(*_, **__):
        warnings.warn("Found GPU0 which is of cuda capability 6.1", stacklevel=1)
        raise torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device\nDetails")

    monkeypatch.setattr(torch, "ones", launch_kernel)
    (message,) = cli.get_refusal("extract", "--data", dataset_directory).splitlines()
    assert "no kernel image" in message and "--device cpu" in message and not recwarn


@pytest.mark.parametrize("name", ["gpu", "0", "cuda:x"])
def test_an_invalid_device_name_gets_examples(cli, dataset_directory, name):
    assert "Examples are cpu, cuda" in cli.get_refusal("extract", "--data", dataset_directory, "--device", name)


@pytest.mark.parametrize("rank, world_size", [("2", "2"), ("-1", "2"), ("0", "0"), ("", "2"), ("1", "")])
def test_invalid_rank_or_world_size_is_refused(cli, dataset_directory, tiny_backbone, monkeypatch, rank, world_size):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", world_size)
    assert f"RANK is '{rank}'" in cli.get_refusal("extract", "--data", dataset_directory, "--backbone", tiny_backbone)


def test_a_rank_affects_no_command_except_extract(cli, dataset_directory, tiny_backbone, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    Path("zeroshot.toml").write_text('head = "zeroshot"')
    cli("reproduce", "zeroshot.toml", "--data", dataset_directory, "--backbone", tiny_backbone)
    assert len(czsl_cache.read_features(dataset_directory, tiny_backbone)["features"]) == 96


def test_a_torch_without_cpu_capabilities_uses_float32(monkeypatch):
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    assert select_dtype(torch.device("cpu")) == torch.float32
