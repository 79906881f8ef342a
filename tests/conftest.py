"""A small drawn data set, and a small random CLIP that loads as any other backbone does."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import open_clip
import pytest
import simulator
import torch
from helpers import FAST_SETTINGS, SHARED, TINY_CONFIG, Cli, create_dataset_files, save_timm
from hypothesis import settings
from safetensors.torch import save_file

import czsl_cache
from czsl_cache import Folders

settings.register_profile("seeded", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("seeded")

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    simulator.register_backend()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """Give each worker, and each process that it starts, one compute thread."""
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture
def simulated_device():
    """The simulator's device module. The simulator is the default device, and any fault fails the test."""
    if HAS_GPU:
        pytest.skip("the simulator would hide the GPU from the other tests")
    with simulator.enable_simulator() as module:
        yield module
    assert simulator.take_faults() == []


@pytest.fixture
def accelerator(request):
    """The name of the GPU or, without one, of the simulator."""
    if HAS_GPU:
        return "cuda"
    request.getfixturevalue("simulated_device")
    return simulator.DEVICE_TYPE


@pytest.fixture(scope="session", autouse=True)
def private_state(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ.pop("CZSL_STORAGE", None)


@pytest.fixture(scope="session")
def tiny_backbone(tmp_path_factory):
    """The name of the small CLIP."""
    directory = tmp_path_factory.mktemp("tiny")
    torch.manual_seed(0)
    model = open_clip.CLIP(**TINY_CONFIG)
    save_file(model.state_dict(), directory / "open_clip_model.safetensors")
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": TINY_CONFIG, "preprocess_cfg": {}}))
    return f"open_clip:local-dir:{directory}"


@pytest.fixture(scope="session")
def tiny_resnet(tmp_path_factory):
    """The name of a small random convolutional network whose last map is 7 × 7, as ResNet18's is."""
    torch.manual_seed(0)
    return save_timm(tmp_path_factory.mktemp("tiny") / "resnet", output_stride=8, input_size=(3, 56, 56))


@pytest.fixture(scope="session")
def dataset_directory(tmp_path_factory):
    return create_dataset_files(tmp_path_factory.mktemp("drawn") / "toy")


@pytest.fixture(scope="session")
def cached_folders(tmp_path_factory, dataset_directory, tiny_backbone, tiny_resnet):
    """Folders whose cache has the drawn set from the small CLIP and the small ResNet. Tests only read it."""
    root = tmp_path_factory.mktemp("cached")
    folders = Folders(root / "data", root / "cache", root / "runs")
    czsl_cache.extract(dataset_directory, [tiny_backbone, tiny_resnet], folders=folders)
    return folders


@pytest.fixture(scope="session")
def resnet18_folders(tmp_path_factory, dataset_directory):
    """Folders whose cache has the drawn set from the pretrained ResNet18, for tests that are marked `slow`."""
    root = tmp_path_factory.mktemp("pretrained")
    folders = Folders(root / "data", root / "cache", root / "runs")
    czsl_cache.extract(dataset_directory, "resnet18", folders=folders)
    return folders


@pytest.fixture(scope="session")
def get_trained_run(cached_folders, dataset_directory, tiny_backbone, tiny_resnet):
    """The result of one finished run of a head, trained when first asked for."""
    results = {}

    def get_result(head):
        if head not in results:
            backbone = tiny_resnet if head == "scd" else tiny_backbone
            results[head] = czsl_cache.train(
                head, dataset_directory, backbone, settings=FAST_SETTINGS[head], folders=cached_folders
            )
        return results[head]

    return get_result


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """Empty directories, which are also the defaults."""
    for name in ("data", "cache", "runs"):
        monkeypatch.setenv(f"CZSL_{name.upper()}", str(tmp_path / name))
    monkeypatch.chdir(tmp_path)
    return Folders()


@pytest.fixture
def cli(folders, capsys):
    return Cli(capsys)


@pytest.fixture
def cached_cli(cli, cached_folders, monkeypatch):
    monkeypatch.setenv("CZSL_CACHE", str(cached_folders.cache))
    return cli


@pytest.fixture
def dataset_copy(dataset_directory, tmp_path):
    """A copy of the drawn set that a test may change."""
    return Path(shutil.copytree(dataset_directory, tmp_path / "own"))


@pytest.fixture
def shared_directory():
    if not SHARED.is_dir():
        pytest.skip("the reference data is not at ../shared")
    return SHARED


@pytest.fixture
def assert_features_match(dataset_copy, tiny_backbone, dataset_directory, cached_folders):
    """Return a function that compares every row with that of an uninterrupted extraction."""

    def compare_features():
        for kind in ("pooled", "layers"):
            expected = czsl_cache.read_features(dataset_directory, tiny_backbone, kind, folders=cached_folders)
            actual = czsl_cache.read_features(dataset_copy, tiny_backbone, kind)
            np.testing.assert_allclose(actual["features"], expected["features"], rtol=2e-3, atol=1e-4)

    return compare_features
