"""The simulator catches a fault of each kind that is planted in the product."""

import copy

import pytest
import simulator
import torch
from helpers import FAST_SETTINGS, format_set_options
from simulator import streams, tensors

import czsl_cache
from czsl_cache import UserError
from czsl_cache.backbones.clip import Clip
from czsl_cache.heads.csp import Csp
from czsl_cache.training import sampler, step

pytestmark = pytest.mark.usefixtures("simulated_device")


@pytest.fixture
def train_head(cached_cli, dataset_directory, tiny_backbone):
    def train_on_device(device=None):
        options = format_set_options(FAST_SETTINGS["csp"])
        arguments = ["--data", dataset_directory, "--backbone", tiny_backbone, "--device", device or "auto"]
        return cached_cli("train", "--head", "csp", *arguments, *options).err

    return train_on_device


@pytest.fixture
def extract_features(folders, dataset_directory, tiny_backbone, monkeypatch):
    monkeypatch.setattr(Clip, "cpu_batch_size", 2)
    return lambda: czsl_cache.extract(dataset_directory, tiny_backbone, needs="crop/pooled")


def assert_fault_was_recorded(text):
    """Later faults may follow from the first, as its exception unwinds."""
    streams.host.callbacks.clear()
    torch.accelerator.synchronize()
    assert text in simulator.take_faults()[0]


def test_labels_that_stay_on_the_host(train_head, monkeypatch):
    monkeypatch.setattr(sampler, "copy_to_device", lambda tensor, device: tensor)
    with pytest.raises(simulator.SimulatorError):
        train_head()
    assert_fault_was_recorded("two devices: cpu and sim:0")


def test_tensors_on_two_accelerators(train_head, monkeypatch):
    monkeypatch.setattr(sampler, "copy_to_device", lambda tensor, device: tensor.to("sim:0"))
    with pytest.raises(simulator.SimulatorError):
        train_head("sim:1")
    assert_fault_was_recorded("two devices: sim:0 and sim:1")


@pytest.mark.parametrize(
    "read_labels",
    [lambda x: x[0].item(), torch.Tensor.cpu, torch.Tensor.unique, lambda x: x[x > 0], lambda x: x.new_tensor([1])],
    ids=["item", "copy", "dynamic shape", "mask", "upload"],
)
def test_a_host_read_in_a_captured_step(read_labels, train_head, monkeypatch):
    compute_loss = Csp.loss

    def read_and_compute_loss(head, batch):
        read_labels(batch.pair)
        return compute_loss(head, batch)

    monkeypatch.setattr(Csp, "loss", read_and_compute_loss)
    assert "continues eagerly" in train_head()
    assert_fault_was_recorded("inside a captured step")


def test_a_capture_on_the_first_devices_stream(train_head, monkeypatch):
    capture_graph = torch.cuda.graph
    monkeypatch.setattr(torch.cuda, "graph", lambda graph, stream: capture_graph(graph))
    assert "continues eagerly" not in train_head("sim:0")
    assert "continues eagerly" in train_head("sim:1")


def test_a_replay_that_reads_freed_memory(train_head, monkeypatch):
    create_graph = step._Graph
    monkeypatch.setattr(step, "_Graph", lambda replay, batch: create_graph(replay, copy.deepcopy(batch)))
    with pytest.raises(simulator.SimulatorError):
        train_head()
    assert_fault_was_recorded("freed since the capture")


def test_a_pinned_buffer_that_is_reused(train_head, monkeypatch):
    buffers = {}

    def copy_through_one_buffer(tensor, device):
        buffer = buffers.setdefault(tensor.shape, tensor.pin_memory())
        buffer.numpy()[:] = tensor.numpy()
        return buffer.to(device, non_blocking=True)

    monkeypatch.setattr(sampler, "copy_to_device", copy_through_one_buffer)
    with pytest.raises(simulator.SimulatorError):
        train_head()
    assert_fault_was_recorded("pinned buffer was reused")


@pytest.mark.parametrize("command", ["train_head", "extract_features"])
def test_a_stream_that_does_not_wait(command, request, monkeypatch):
    monkeypatch.setattr(streams.Stream, "wait_stream", lambda *_: None)
    with pytest.raises(simulator.SimulatorError):
        request.getfixturevalue(command)()
    assert_fault_was_recorded("without waiting")


def test_an_upload_that_is_freed_while_it_is_used(extract_features, monkeypatch):
    monkeypatch.setattr(tensors.DeviceTensor, "record_stream", lambda *_: None)
    extract_features()
    assert_fault_was_recorded("without `record_stream`")


def test_a_download_that_is_read_early(extract_features, monkeypatch):
    monkeypatch.setattr(streams.Event, "synchronize", lambda self: None)
    with pytest.raises(UserError, match="float16"):
        extract_features()
