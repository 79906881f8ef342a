"""Network file systems without `flock`, GPUs that torch cannot use, and older releases of torch."""

import fcntl
import os
import warnings

import pytest
import torch
from helpers import FAST_SETTINGS, format_set_options

from czsl_cache.runtime.device import select_dtype
from czsl_cache.storage import locks


@pytest.fixture(params=[None, 37, 95, 524])
def flock_errno(request, monkeypatch):
    def raise_os_error(*_):
        raise OSError(request.param, os.strerror(request.param))

    if request.param:
        monkeypatch.setattr(fcntl, "flock", raise_os_error)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.6)


def test_commands_work_and_a_locked_run_directory_is_refused(
    cli, dataset_directory, tiny_backbone, tmp_path, flock_errno
):
    assert (
        cli.run_json("extract", "--data", dataset_directory, "--backbone", tiny_backbone, "--for", "csp")[0]["encoded"]
        == 96
    )
    train = ["train", "--head", "csp", *format_set_options(FAST_SETTINGS["csp"]), "--out", "run"]
    with locks.create_lock(tmp_path / "run/.lock"):
        assert "Another process" in cli.get_refusal(*train)
    assert cli.run_json(*train)["epoch"] in (1, 2)
    assert len(cli.run_json("sweep", "--head", "zeroshot", "--trials", 2)["trials"]) == 2


@pytest.mark.parametrize("flock_errno", [37], indirect=True)
def test_the_lease_of_a_process_killed_on_another_host_expires(tmp_path, flock_errno):
    with locks.create_lock(tmp_path / "lock") as lock:
        marker = (tmp_path / lock.lock_file).read_text()
    (tmp_path / lock.lock_file).write_text(marker.replace(os.uname().nodename, "another-host"))
    with locks.create_lock(tmp_path / "lock", blocking=False) as lock:
        assert lock.is_locked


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
def test_a_rank_outside_the_world_is_refused(cli, dataset_directory, tiny_backbone, monkeypatch, rank, world_size):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", world_size)
    assert f"RANK is '{rank}'" in cli.get_refusal("extract", "--data", dataset_directory, "--backbone", tiny_backbone)


def test_a_torch_without_cpu_capabilities_uses_float32(monkeypatch):
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    assert select_dtype(torch.device("cpu")) == torch.float32
