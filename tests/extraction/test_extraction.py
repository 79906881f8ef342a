"""The extraction pipeline: incremental encoding, concurrency, failures and devices."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from helpers import (
    FAST_SETTINGS,
    format_set_options,
    join_process,
    read_rows,
    save_timm,
    start_process,
    wait_until,
    write_rows,
)
from PIL import Image

import czsl_cache
from czsl_cache import Folders, RunError, UserError
from czsl_cache.backbones.registry import load_backbone
from czsl_cache.cache import indexing
from czsl_cache.cache.labelled import load_cached_dataset
from czsl_cache.cache.shards import get_row_count
from czsl_cache.cache.signatures import load_signatures
from czsl_cache.cache.store import Feature, Store
from czsl_cache.data.loading import load_dataset
from czsl_cache.extraction import decoder, loader, pipeline, writer
from czsl_cache.extraction.encoder import PixelEncoder
from czsl_cache.extraction.pipeline import extract_features
from czsl_cache.images import decoding as images
from czsl_cache.images.views import Geometry
from czsl_cache.runtime.device import select_device
from czsl_cache.runtime.parallel import map_in_threads

SMALL_SHARDS = """
from czsl_cache.backbones.clip import Clip
from czsl_cache.extraction import writer
writer.SHARD_ROWS = 8
Clip.cpu_batch_size = 8
"""
SIGNAL_AT_FSYNC = """
import os
count, fsync = 0, os.fsync
def signal_and_fsync(file):
    global count
    if (count := count + 1) == {fsync_index}:
        os.kill(os.getpid(), {signal})
    fsync(file)
os.fsync = signal_and_fsync
"""
POOLED = Feature("crop", "pooled")


@pytest.fixture
def arguments(dataset_copy, tiny_backbone):
    return ["extract", "--data", dataset_copy, "--backbone", tiny_backbone, "--for", "ulao"]


@pytest.fixture
def backbone(tiny_backbone):
    backbone = load_backbone(tiny_backbone)
    backbone.cpu_batch_size = 4
    return backbone


@pytest.fixture
def run_pipeline(dataset_copy, folders):
    def extract_requests(requests, device="cpu", cache_directory=folders.cache, **options):
        dataset = load_dataset(dataset_copy, folders.data)
        return extract_features(dataset, requests, cache_directory, select_device(device), **options)

    return extract_requests


@pytest.fixture
def decoder_processes(monkeypatch):
    """Use subprocesses for any number of images, and return the list of those started."""
    processes = []
    popen = subprocess.Popen

    def record_process(command, **options):
        process = popen(command, **options)
        if decoder._BOOTSTRAP in command:
            processes.append(process)
        return process

    monkeypatch.setattr(loader, "MIN_ROWS_FOR_PROCESSES", 0)
    monkeypatch.setattr(subprocess, "Popen", record_process)
    return processes


def list_shards(pattern="*/*/*"):
    return sorted(Folders().cache.glob(f"{pattern}/*.h5"))


def read_store_features(result, feature):
    """Return a feature's rows in the store of an extraction result, sorted by key."""
    keys = []
    values = []
    for path in Path(result["folder"], str(feature)).glob("*.h5"):
        with h5py.File(path) as file:
            keys.append(file["keys"][:])
            values.append(file["features"][:])
    return torch.from_numpy(np.concatenate(values)[np.argsort(np.concatenate(keys))]).float().flatten(1)


def record_calls(monkeypatch, owner, name):
    calls = []
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


def test_only_missing_rows_are_encoded(cli, arguments, dataset_copy, tiny_backbone):
    assert [cli.run_json(*arguments)[0]["encoded"] for _ in range(2)] == [96, 0]
    first = list_shards()
    before = czsl_cache.read_features(dataset_copy, tiny_backbone)["features"]

    rows = read_rows(dataset_copy / "labels.csv")
    rows[0]["attr"] = "green"
    rows[1]["image"] = "renamed.png"
    (dataset_copy / "images/001.png").rename(dataset_copy / "renamed.png")
    write_rows(dataset_copy / "labels.csv", rows[:-1])
    assert cli.run_json(*arguments)[0]["encoded"] == 0

    status = (dataset_copy / "images/002.png").stat()
    Image.new("RGB", (9, 9), "red").save(dataset_copy / "images/002.png")
    os.utime(dataset_copy / "images/002.png", ns=(status.st_atime_ns, status.st_mtime_ns))
    Image.new("RGB", (9, 9), "blue").save(dataset_copy / "added.png")
    write_rows(dataset_copy / "labels.csv", [*rows[:-1], rows[-1] | {"image": "added.png"}])
    message = cli.get_refusal("train", "--head", "ulao")
    assert "2 of the 96 images" in message
    assert cli.run_json(*shlex.split(message.splitlines()[-1])[1:])[0]["encoded"] == 2
    changed = (czsl_cache.read_features(dataset_copy, tiny_backbone)["features"] != before).any(1)
    assert np.flatnonzero(changed).tolist() == [2, 95]

    cli(*arguments[:-1], "crop/tokens")
    assert set(first) < set(list_shards()) and sum(map(get_row_count, list_shards("*/crop/pooled"))) == 98


@pytest.mark.slow
@pytest.mark.parametrize(
    "fsync_index, signal_number", [(index, signal.SIGKILL) for index in (1, 2, 3, 4, 5, 14, 27)] + [(14, signal.SIGINT)]
)
def test_interrupted_extraction_resumes(
    cli, arguments, assert_features_match, dataset_copy, tiny_backbone, fsync_index, signal_number
):
    prelude = SMALL_SHARDS + SIGNAL_AT_FSYNC.format(fsync_index=fsync_index, signal=int(signal_number))
    assert join_process(start_process(*arguments, prelude=prelude)) == (
        1 if signal_number == signal.SIGINT else -signal.SIGKILL
    )
    if signal_number == signal.SIGKILL:  # After SIGINT, the writer stores its queue, which may be all that remains.
        assert "czsl extract" in cli.get_refusal(
            "train", "--head", "ulao", "--data", dataset_copy, "--backbone", tiny_backbone
        )
    encoded_count = cli.run_json(*arguments)[0]["encoded"]
    unwritten_count = 96 - 8 * (max(fsync_index - 4, 0) // 3)  # A batch has a shard for each of three kinds.
    assert encoded_count == unwritten_count if signal_number == signal.SIGKILL else encoded_count < unwritten_count
    assert_features_match()
    cli("cache", "verify")


@pytest.mark.slow
def test_free_space_is_checked_and_a_failed_write_changes_nothing(cli, arguments, assert_features_match, monkeypatch):
    cli(*arguments)
    before = list_shards()
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"
    assert join_process(start_process(*arguments[:-1], "crop/tokens", prelude=limit)) == 1
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=100_000))
    assert "needs 0.2 MB" in cli.get_refusal(*arguments[:-1], "crop/tokens")
    assert list_shards() == before and not list(Folders().cache.rglob("*.partial"))
    assert_features_match()


def test_full_file_system_leaves_the_cache_valid(cli, arguments, assert_features_match, folders, monkeypatch):
    folders.cache.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", folders.cache]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("this user cannot mount a small file system")
    try:
        cli(*arguments)
        (folders.cache / "filler").write_bytes(bytes(shutil.disk_usage(folders.cache).free - 100_000))
        assert "needs 0.2 MB" in cli.get_refusal(*arguments[:-1], "crop/tokens")
        monkeypatch.setattr("czsl_cache.extraction.pipeline.require_space", lambda *_: None)
        assert "No space left" in cli(*arguments[:-1], "crop/tokens", status=1).err
        cli("cache", "verify")
        assert_features_match()
    finally:
        subprocess.run(["umount", "--lazy", folders.cache], check=True)


@pytest.mark.slow
def test_concurrent_extractions_give_a_valid_cache(cli, arguments, assert_features_match):
    assert list(map(join_process, [start_process(*arguments, prelude=SMALL_SHARDS) for _ in range(2)])) == [0, 0]
    assert_features_match()
    cli("cache", "verify")


@pytest.mark.slow
def test_ranks_partition_the_images(folders, arguments, assert_features_match):
    ranks = [start_process(*arguments, environment={"RANK": rank, "WORLD_SIZE": "2"}) for rank in "01"]
    assert list(map(join_process, ranks)) == [0, 0]
    counts = list(map(get_row_count, list_shards("*/crop/pooled")))
    assert len(counts) == 2 and sum(counts) == 96
    assert_features_match()


@pytest.fixture
def unsplit_photos(dataset_copy):
    """The drawn set without its split, so that it needs signatures. Four images are JPEGs that decode at half scale."""
    rows = [row | {"set": ""} for row in read_rows(dataset_copy / "labels.csv")]
    for row in rows[:4]:
        image = Image.open(dataset_copy / row["image"]).resize((1600, 1400))
        row["image"] = row["image"].replace(".png", ".jpg")
        image.save(dataset_copy / row["image"])
    write_rows(dataset_copy / "labels.csv", rows)
    return dataset_copy


@pytest.fixture
def resnet_224(tmp_path):
    """The name of a small random network with ResNet18's input size, which determines the scale of JPEG decoding."""
    torch.manual_seed(0)
    return save_timm(tmp_path / "resnet", input_size=(3, 224, 224), crop_pct=0.875)


@pytest.fixture
def count_passes(monkeypatch):
    """Return a function that gives the numbers of image files read, hashed and decoded since its previous call."""
    reads = record_calls(monkeypatch, decoder, "read_image_bytes")
    monkeypatch.setattr(images, "read_image_bytes", decoder.read_image_bytes)
    hashes = record_calls(monkeypatch, images, "has_inferred_white_level")
    decodes = record_calls(monkeypatch, images, "_read_transposition")

    def take_counts():
        image_hashes = [content for (content,) in hashes if not content.startswith(b"([")]  # Labels are hashed too.
        counts = len(reads), len(image_hashes), len(decodes)
        for calls in (reads, hashes, decodes):
            calls.clear()
        return counts

    return take_counts


@pytest.mark.parametrize("rank_count", [1, 3])
def test_a_new_file_is_read_hashed_and_decoded_once(
    cli, unsplit_photos, count_passes, monkeypatch, rank_count, resnet_224
):
    arguments = ["extract", "--data", unsplit_photos, "--backbone", resnet_224, "--for", "crop/pooled,pad/pooled"]
    monkeypatch.setenv("WORLD_SIZE", str(rank_count))
    for rank in range(rank_count):
        monkeypatch.setenv("RANK", str(rank))
        assert cli.run_json(*arguments)[0]["encoded"] == 96 // rank_count
    assert count_passes() == (96, 96, 96)
    cli(*arguments)
    assert len(czsl_cache.read_features(unsplit_photos, resnet_224)["features"]) > 90
    assert count_passes() == (0, 0, 0)


@pytest.mark.parametrize("uses_processes", [False, True])
def test_a_moved_file_is_hashed_but_not_decoded(cli, arguments, dataset_copy, count_passes, request, uses_processes):
    cli(*arguments)
    count_passes()
    if uses_processes:
        request.getfixturevalue("decoder_processes")
    arguments[2] = dataset_copy.rename("moved")
    Image.new("RGB", (9, 9), "red").save("moved/images/002.png")
    assert cli.run_json(*arguments)[0]["encoded"] == 1
    assert count_passes() == ((0, 0, 0) if uses_processes else (96, 96, 1))
    cli("train", "--head", "zeroshot", "--data", "moved")
    assert count_passes() == (0, 0, 0)


def test_new_files_get_only_the_features_that_their_content_lacks(cli, arguments, dataset_copy, assert_features_match):
    rows = read_rows(dataset_copy / "labels.csv")
    subset_directory = shutil.copytree(dataset_copy, "half")
    write_rows(Path(subset_directory, "labels.csv"), rows[::2])
    cli("extract", "--data", subset_directory, *arguments[3:-1], "crop/pooled")
    shutil.copyfile(dataset_copy / rows[1]["image"], dataset_copy / "copy.png")
    write_rows(dataset_copy / "labels.csv", [*rows, rows[1] | {"image": "copy.png"}, rows[3] | {"attr": "green"}])
    assert cli.run_json(*arguments)[0]["encoded"] == 96
    assert [sum(map(get_row_count, list_shards(f"*/crop/{kind}"))) for kind in ("pooled", "layers")] == [96, 96]
    write_rows(dataset_copy / "labels.csv", rows)
    assert_features_match()


def test_a_moved_dataset_needs_no_free_space(cli, arguments, dataset_copy, monkeypatch):
    cli(*arguments)
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1000))
    arguments[2] = dataset_copy.rename("moved")
    assert cli.run_json(*arguments)[0]["encoded"] == 0


def test_signatures_and_features_do_not_depend_on_what_is_extracted_with_them(
    run_pipeline, backbone, unsplit_photos, folders, tmp_path, resnet_224
):
    [separate_result] = run_pipeline([(backbone, [POOLED])], cache_directory=tmp_path / "separate", record=False)
    joint_result, _ = run_pipeline([(backbone, [POOLED]), (load_backbone(resnet_224), [POOLED])])
    torch.testing.assert_close(
        *(read_store_features(r, POOLED) for r in (joint_result, separate_result)), rtol=1e-3, atol=1e-5
    )
    dataset = load_dataset(unsplit_photos, folders.data)
    keys = indexing.index_images(folders.cache, dataset).keys
    expected = load_signatures(tmp_path / "empty", dataset, keys)
    shutil.rmtree(unsplit_photos / "images")
    assert np.array_equal(load_signatures(folders.cache, dataset, keys), expected)


@pytest.mark.slow
def test_rank_preserves_concurrent_manifest_updates(cli, arguments, dataset_copy, folders, monkeypatch):
    for name in ("000", "001"):
        (dataset_copy / f"images/{name}.png").write_bytes(name.encode())
    scan_images = pipeline.scan_images

    def scan_and_run_other_rank(*scan_arguments):
        index = scan_images(*scan_arguments)
        other_rank = start_process(*arguments, "--skip-unreadable", environment={"RANK": "1", "WORLD_SIZE": "2"})
        assert join_process(other_rank) == 0
        return index

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(pipeline, "scan_images", scan_and_run_other_rank)
    cli(*arguments, "--skip-unreadable")
    assert not scan_images(folders.cache, load_cached_dataset(dataset_copy, folders)).unhashed
    assert "Leaving out 2" in cli("train", "--head", "zeroshot").err


@pytest.mark.slow
def test_keys_are_saved_during_the_extraction(cli, arguments, dataset_copy, folders):
    prelude = SMALL_SHARDS + "from czsl_cache.extraction import recorder; recorder.FLUSH_SECONDS = -1"
    prelude += SIGNAL_AT_FSYNC.format(fsync_index=25, signal=int(signal.SIGKILL))
    assert join_process(start_process(*arguments, prelude=prelude)) == -signal.SIGKILL
    unhashed_rows = pipeline.scan_images(folders.cache, load_cached_dataset(dataset_copy, folders)).unhashed
    assert len(unhashed_rows) <= cli.run_json(*arguments)[0]["encoded"] < 96


def test_a_file_that_changes_after_it_was_indexed_is_not_stored(cli, arguments, dataset_copy, monkeypatch):
    cli(*arguments)
    monkeypatch.setattr(
        PixelEncoder, "verify_precision", lambda *_: Image.new("RGB", (9, 9)).save(dataset_copy / "images/000.png")
    )
    assert "images/000.png: changed during the extraction" in cli.get_refusal(*arguments[:-1], "pad/pooled")
    assert sum(map(get_row_count, list_shards("*/pad/pooled"))) == 95


@pytest.mark.slow
def test_concurrent_extraction_does_not_affect_a_streaming_trainer(
    cli, arguments, dataset_copy, tiny_backbone, tmp_path
):
    cli(*arguments)
    train = [
        "train",
        "--head",
        "ulao",
        "--data",
        dataset_copy,
        *format_set_options(FAST_SETTINGS["ulao"] | {"epochs": 25}),
    ]
    streaming = "from czsl_cache.cache import reader; reader.MAX_RESIDENT_CPU_BYTES = 0"
    trainers = [start_process(*train, "--out", tmp_path / "isolated")]
    assert join_process(trainers[0]) == 0
    trainers.append(start_process(*train, "--out", tmp_path / "concurrent", prelude=streaming))
    wait_until((tmp_path / "concurrent/run.json").exists)
    other_dataset = Path(shutil.copytree(dataset_copy, tmp_path / "other_dataset"))
    for path in (other_dataset / "images").iterdir():
        Image.open(path).rotate(180).save(path)
    cli("extract", "--data", other_dataset, "--backbone", tiny_backbone)
    assert join_process(trainers[1]) == 0
    assert cli.run_json("compare", "isolated", "concurrent")["difference"] == {"auc": 0, "low": 0, "high": 0}


def test_all_unreadable_images_are_reported_and_skipping_is_recorded(cli, arguments, dataset_copy):
    content = (dataset_copy / "images/010.png").read_bytes()
    (dataset_copy / "images/010.png").write_bytes(content[:500])
    (dataset_copy / "images/011.png").unlink()
    for name in ("012", "013"):
        (dataset_copy / f"images/{name}.png").write_bytes(b"")
    message = cli.get_refusal(*arguments)
    assert all(f"images/01{number}.png" in message for number in range(4))
    assert "4 of the 96 images" in cli.get_refusal("train", "--head", "zeroshot")
    assert cli.run_json(*arguments, "--skip-unreadable")[0]["encoded"] == 0
    assert len(cli.run_json("cache", "list")["sets"][0]["skipped"]) == 4
    assert "images/010.png: damaged" in cli(*arguments).err.partition("Still unreadable")[2]
    assert "Leaving out 4" in cli("train", "--head", "zeroshot").err
    (dataset_copy / "images/010.png").write_bytes(content)
    result = cli.run_json(*arguments)[0]
    assert (result["encoded"], len(result["skipped"])) == (1, 3)


def test_skipped_image_is_retried_although_its_file_is_unchanged(
    cli, arguments, dataset_copy, folders, assert_features_match
):
    dataset = load_dataset(dataset_copy, folders.data)
    index = indexing.index_images(folders.cache, dataset)
    index.skipped = {"images/010.png": "damaged: "}
    indexing.update_manifest(folders.cache, dataset, index)
    result = cli.run_json(*arguments)[0]
    assert (result["encoded"], result["skipped"]) == (96, {})
    assert_features_match()


def test_backbones_share_decoding_and_resizing(run_pipeline, backbone, tiny_backbone, monkeypatch, tmp_path):
    other = load_backbone(tiny_backbone)
    other.network.visual.proj.neg_()
    other.cpu_batch_size = 7
    pad = Feature("pad", "pooled")
    expected = run_pipeline([(other, [POOLED])], cache_directory=tmp_path / "separate", precision="float32")[0]
    monkeypatch.setattr(PixelEncoder, "verify_precision", lambda *_: None)
    decodes = record_calls(monkeypatch, images, "decode_image")
    renders = record_calls(monkeypatch, Geometry, "render_view")
    first, second = run_pipeline([(backbone, [POOLED, pad]), (other, [POOLED]), (other, [])], precision="float32")
    assert (len(decodes), len(renders), first["encoded"], second["encoded"]) == (96, 2 * 96, 96, 96)
    for result, sign in ((first, -1), (second, 1)):
        actual = sign * read_store_features(result, POOLED)
        torch.testing.assert_close(actual, read_store_features(expected, POOLED), rtol=2e-3, atol=1e-3)
    assert [result["encoded"] for result in run_pipeline([(backbone, [pad]), (other, [pad])])] == [0, 96]


def test_decoder_processes_and_threads_give_equal_results(run_pipeline, backbone, dataset_copy, tmp_path, request):
    (dataset_copy / "images/010.png").write_bytes(b"")
    features = [POOLED, Feature("pad", "pooled"), Feature("aug0", "grid")]
    [expected] = run_pipeline([(backbone, features)], cache_directory=tmp_path / "threads", skip_unreadable=True)
    processes = request.getfixturevalue("decoder_processes")
    [actual] = run_pipeline([(backbone, features)], skip_unreadable=True)
    assert actual["encoded"] == 95 and actual["skipped"] == expected["skipped"]
    assert all(torch.equal(read_store_features(actual, f), read_store_features(expected, f)) for f in features)
    assert processes and all(process.poll() is not None for process in processes)


def test_decoder_process_exits_when_its_socket_closes_and_does_not_import_torch():
    process = decoder._DecoderProcess(np.zeros(0, "S32"), 0)
    process._answers.close()
    process._connection.close()
    assert process._process.wait(60) == 0
    script = "import sys, czsl_cache.extraction.decoder; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_killed_decoder_process_is_a_run_error(run_pipeline, backbone, decoder_processes, monkeypatch):
    monkeypatch.setattr(PixelEncoder, "verify_precision", lambda *_: decoder_processes[0].kill())
    with pytest.raises(RunError, match="decoder process exited with status -9"):
        run_pipeline([(backbone, [POOLED])], skip_unreadable=True)
    assert all(process.poll() is not None for process in decoder_processes)
    monkeypatch.setattr(PixelEncoder, "verify_precision", lambda *_: None)
    assert run_pipeline([(backbone, [POOLED])])[0]["skipped"] == {}


@pytest.mark.parametrize("owner, name", [(images, "decode_image"), (PixelEncoder, "submit_batch"), (Store, "add_rows")])
def test_error_in_one_stage_stops_the_others(run_pipeline, backbone, monkeypatch, owner, name):
    def raise_error(*_, **__):
        raise RunError("injected")

    monkeypatch.setattr(writer, "SHARD_ROWS", 4)
    monkeypatch.setattr(loader, "MAX_WORKERS", 1)
    monkeypatch.setattr(loader, "MAX_CHUNK_ROWS", 4)
    reads = record_calls(monkeypatch, decoder, "read_image_bytes")
    monkeypatch.setattr(owner, name, raise_error)
    threads = set(threading.enumerate())
    with pytest.raises(RunError, match="injected"):
        run_pipeline([(backbone, [POOLED])])
    assert len(reads) < 96 and set(threading.enumerate()) <= threads


def test_interrupt_stores_the_encoded_batches(run_pipeline, backbone, monkeypatch):
    submit_batch = PixelEncoder.submit_batch
    counter = iter(range(96))

    def interrupt_fourth_batch(*arguments):
        if next(counter) == 3:
            raise KeyboardInterrupt
        return submit_batch(*arguments)

    monkeypatch.setattr(PixelEncoder, "submit_batch", interrupt_fourth_batch)
    with pytest.raises(KeyboardInterrupt):
        run_pipeline([(backbone, [POOLED])])
    assert run_pipeline([(backbone, [POOLED])])[0]["encoded"] == 96 - 3 * 4


def test_partial_shards_are_flushed_after_the_timeout(run_pipeline, backbone, monkeypatch):
    monkeypatch.setattr(writer, "FLUSH_SECONDS", -1)
    run_pipeline([(backbone, [POOLED])])
    assert list(map(get_row_count, list_shards())) == [4] * 24


@pytest.mark.parametrize("device", ["cpu", "auto"])
def test_non_finite_features_are_not_stored(run_pipeline, backbone, accelerator, device):
    backbone.network.visual.proj.mul_(1e6)
    with pytest.raises(UserError, match="float16"):
        run_pipeline([(backbone, [POOLED])], device, precision="float32")
    assert not list_shards()


def test_thread_map_is_ordered_and_bounded():
    items = iter(range(100))
    results = map_in_threads(lambda item: -item, items, 8)
    assert [next(results) for _ in range(3)] == [0, -1, -2]
    results.close()
    assert next(items) == 8


@pytest.mark.parametrize("precision", ["float32", "auto"])
def test_accelerator_features_equal_cpu_features(
    accelerator, run_pipeline, backbone, tiny_resnet, dataset_copy, decoder_processes, tmp_path, precision
):
    (dataset_copy / "images/010.png").write_bytes(b"")
    requests = [
        (network, [Feature(view, kind) for view in ("crop", "aug0") for kind in network.spec.shapes])
        for network in (backbone, load_backbone(tiny_resnet))
    ]
    expected = run_pipeline(requests, "cpu", tmp_path / "cpu", precision="float32", skip_unreadable=True)
    actual = run_pipeline(requests, accelerator, precision=precision, skip_unreadable=True)
    for (_, features), *results in zip(requests, actual, expected, strict=True):
        for feature in features:
            assert torch.cosine_similarity(*(read_store_features(r, feature) for r in results)).min() >= 0.9995
