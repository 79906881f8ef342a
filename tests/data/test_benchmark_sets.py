"""The field's layout, and `czsl data get` against a loopback server."""

import functools
import io
import pickle
import struct
import subprocess
import sys
import tarfile
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import FAST_SETTINGS, format_set_options, read_rows

from czsl_cache import UserError
from czsl_cache.data.dataset import SPLITS, TRAIN
from czsl_cache.data.downloads import benchmarks
from czsl_cache.data.loading import load_dataset
from czsl_cache.data.readers.layout import METADATA_FILE, PAIR_LIST_DIRECTORY
from czsl_cache.images.reader import ImageReader

RECORDS = [
    {"image": "old_car/1.jpg", "attr": "old", "obj": "car", "set": "train"},
    {"image": "old_car/a, 'b'%20.jpg", "attr": "old", "obj": "car", "set": "val"},
    {"image": "new_hat/2.jpg", "attr": "new", "obj": "hat", "set": "train"},
    {"image": "new_car/3.jpg", "attr": "new", "obj": "car", "set": "test"},
    {"image": "adj_car/4.jpg", "attr": "NA", "obj": "car", "set": "NA"},
    {"image": "odd_car/5.jpg", "attr": "odd", "obj": "car", "set": "train"},
]


def create_label_files(prefix, records=RECORDS, extra=""):
    buffer = io.BytesIO()
    torch.save(records, buffer)
    files = {f"{prefix}{METADATA_FILE}": buffer.getvalue()}
    for name in SPLITS:
        lines = {f"{r['attr']} {r['obj']}\n" for r in records if r["set"] == name and r["attr"] != "odd"}
        files[f"{prefix}{PAIR_LIST_DIRECTORY}/{name}_pairs.txt"] = ("".join(lines) + extra * (name == "train")).encode()
    return files


def write_archive(path, files):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return path
    with tarfile.open(path, "w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


@pytest.fixture
def archive_directory(tmp_path, monkeypatch):
    """A directory of archives with the structure of the real archives, served instead of them."""
    directory = tmp_path / "site"
    directory.mkdir()
    images = {record["image"]: record["image"].encode() for record in RECORDS}
    mit = {f"release_dataset/images/{name.replace('_', ' ')}": content for name, content in images.items()}
    write_archive(
        directory / "mit.zip", mit | {"release_dataset/images/new hat/1.jpg": b"the same name in another directory"}
    )
    write_archive(
        directory / "zappos.zip", {f"ut-zap50k-images/Boots/Levi's&#174;./{Path(n).name}": c for n, c in images.items()}
    )
    write_archive(directory / "splits.tar.gz", create_label_files("mit-states/") | create_label_files("ut-zap50k/"))
    write_archive(
        directory / "cgqa.zip", create_label_files("cgqa/") | {f"cgqa/images/{name}": c for name, c in images.items()}
    )
    server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=directory))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    files = {
        "mitstates": ["mit.zip", "splits.tar.gz"],
        "utzappos": ["zappos.zip", "splits.tar.gz"],
        "cgqa": ["cgqa.zip"],
    }
    for name, file_names in files.items():
        urls = tuple(f"http://127.0.0.1:{server.server_port}/{file}" for file in file_names)
        monkeypatch.setitem(benchmarks.BENCHMARKS, name, benchmarks.Benchmark(urls, (2, 1, 1)))
    yield directory
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("name", ["MIT-States", "ut-zap50k", "C-GQA"])
def test_get_installs_each_benchmark(cli, archive_directory, folders, name):
    assert cli.run_json("data", "get", name)["images"] == {"train": 2, "val": 1, "test": 1}
    dataset = load_dataset(name, folders.data)
    assert [(dataset.roots[0] / image).read_text() for image in dataset.images] == [r["image"] for r in RECORDS[:4]]
    assert "Downloading" not in cli("data", "get", name).err


def test_failed_download_leaves_no_file_and_a_local_archive_is_accepted(cli, archive_directory, folders):
    manual_archive = (archive_directory / "mit.zip").rename("manual.zip")
    assert "--archive" in cli.get_refusal("data", "get", "mitstates")
    (archive_directory / "mit.zip").write_text("<html>Moved</html>")
    assert "web page" in cli.get_refusal("data", "get", "mitstates")
    assert not [path for path in folders.data.rglob("*") if path.is_file()]
    assert cli.run_json("data", "get", "mitstates", "--archive", manual_archive)["attrs"] == 2


def test_wrong_counts_and_absent_images_are_refused(cli, archive_directory, folders):
    write_archive(archive_directory / "cgqa.zip", create_label_files("cgqa/", RECORDS[1:]) | {"cgqa/images/1.jpg": b""})
    assert "(1, 1, 1)" in cli.get_refusal("data", "get", "cgqa")
    write_archive(archive_directory / "zappos.zip", {"1.jpg": b""})
    assert "new_hat/2.jpg" in cli.get_refusal("data", "get", "utzappos")
    assert [path.name for path in folders.data.iterdir()] == ["downloads"]


@pytest.mark.parametrize("suffix", [".zip", ".tgz"])
@pytest.mark.parametrize("entry", ["../../../escaped", "..\\..\\..\\escaped", "{}/escaped"])
def test_path_traversal_in_an_archive_is_refused(cli, archive_directory, tmp_path, suffix, entry):
    archive = write_archive(tmp_path / f"bad{suffix}", {entry.format(tmp_path): b"x"})
    assert "refused" in cli.get_refusal("data", "get", "cgqa", "--archive", archive)
    assert not list(tmp_path.rglob("*escaped"))


def test_path_traversal_in_links_and_labels_is_refused(cli, archive_directory, tmp_path):
    with tarfile.open(tmp_path / "link.tar", "w") as archive:
        member = tarfile.TarInfo("images")
        member.type = tarfile.SYMTYPE
        member.linkname = str(tmp_path)
        archive.addfile(member)
    assert "refused" in cli.get_refusal("data", "get", "cgqa", "--archive", "link.tar")
    records = [RECORDS[0] | {"image": "../../../../1.jpg"}, *RECORDS[1:]]
    write_archive(tmp_path / "labels.zip", create_label_files("cgqa/", records) | {"1.jpg": b""})
    assert "outside" in cli.get_refusal("data", "get", "cgqa", "--archive", "labels.zip")


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_t7_that_runs_code_is_refused_and_a_missing_one_is_explained(cli, tmp_path):
    write_files(tmp_path / "set", create_label_files(""))
    torch.save([Payload(tmp_path / "ran")], tmp_path / "set" / METADATA_FILE)
    assert "refused" in cli.get_refusal("data", "check", "set")
    assert not (tmp_path / "ran").exists()
    (tmp_path / "set" / METADATA_FILE).unlink()
    assert "czsl data get" in cli.get_refusal("data", "check", "set")


def test_images_keep_their_recorded_split_and_a_listed_pair_without_images_trains(cli, dataset_copy, tiny_backbone):
    records = [
        row | {"image": row["image"][7:], "attr": row["attr"].replace(" ", ".")}
        for row in read_rows(dataset_copy / "labels.csv")
    ]
    write_files(dataset_copy, create_label_files("", records, extra="green hexagon\n"))
    dataset = load_dataset(dataset_copy, dataset_copy)
    assert [SPLITS[split] for split in dataset.split] == [record["set"] for record in records]
    assert len(dataset.get_pairs(TRAIN)) == 9
    assert "green hexagon" in cli("data", "check", dataset_copy).out
    cli("extract", "--data", dataset_copy, "--backbone", tiny_backbone)
    for head in ("best", "ulao"):
        result = cli.run_json("train", "--head", head, *format_set_options(FAST_SETTINGS[head] | {"epochs": 20}))
        metrics = result["test"]["closed"]
        assert 0 < metrics["auc"] <= metrics["seen"] * metrics["unseen"] / 100 + 1e-6, head


UNICODE_RECORDS = [*RECORDS[:4], {"image": "old_café/é.jpg", "attr": "old", "obj": "café", "set": "test"}]


def load_records(directory):
    dataset = load_dataset(directory, directory)
    return [
        dict(zip(("image", "attr", "obj", "set"), (image, *dataset.vocabulary.names(pair), SPLITS[split]), strict=True))
        for image, pair, split in zip(dataset.images, dataset.pair, dataset.split, strict=True)
    ]


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("convert", [str, np.str_, str.encode, lambda text: np.bytes_(text.encode())])
def test_each_t7_format_loads(tmp_path, convert, is_zip, protocol):
    write_files(tmp_path, create_label_files("", UNICODE_RECORDS))
    records = [
        {key: convert(value) for key, value in (record | {"note": ""}).items()} | {"index": np.int64(1)}
        for record in [*UNICODE_RECORDS, RECORDS[4]]
    ]
    torch.save(records, tmp_path / METADATA_FILE, pickle_protocol=protocol, _use_new_zipfile_serialization=is_zip)
    assert load_records(tmp_path) == UNICODE_RECORDS


def pickle_python2_string(content):
    return pickle.BINSTRING + struct.pack("<i", len(content)) + content


def pickle_python2_numpy_string(content):
    dtype = b"cnumpy\ndtype\n" + pickle_python2_string(b"S%d" % len(content)) + b"K\0K\1\x87R"
    state = b"(K\3U\1|NNNK%cK\1K\0tb" % len(content)
    return b"cnumpy.core.multiarray\nscalar\n" + dtype + state + pickle_python2_string(content) + b"\x86R"


@pytest.mark.parametrize("pickle_value", [pickle_python2_string, pickle_python2_numpy_string])
def test_a_t7_from_python2_loads_without_torch(tmp_path, pickle_value):
    body = b"".join(
        b"}(" + b"".join(pickle_python2_string(k.encode()) + pickle_value(v.encode()) for k, v in record.items()) + b"u"
        for record in [*UNICODE_RECORDS, RECORDS[4]]
    )
    header = b"".join(pickle.dumps(part, 2) for part in (torch.serialization.MAGIC_NUMBER, 1001, {}))
    (tmp_path / METADATA_FILE).write_bytes(header + b"\x80\2](" + body + b"e." + pickle.dumps([], 2))
    assert load_records(tmp_path) == UNICODE_RECORDS
    script = (
        "import sys, pathlib; from czsl_cache.data.readers.layout import read_metadata;"
        "read_metadata(pathlib.Path(sys.argv[1])); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


@pytest.mark.parametrize("index", range(4))
def test_no_pickle_of_a_legacy_t7_runs_code(tmp_path, index):
    parts = [torch.serialization.MAGIC_NUMBER, 1001, {}, RECORDS]
    parts[index] = Payload(tmp_path / "ran")
    (tmp_path / METADATA_FILE).write_bytes(b"".join(map(pickle.dumps, parts)))
    with pytest.raises(UserError, match=r"refused.*io\.open"):
        load_records(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_truncated_t7_is_refused(tmp_path, is_zip):
    torch.save(RECORDS, tmp_path / METADATA_FILE, _use_new_zipfile_serialization=is_zip)
    (tmp_path / METADATA_FILE).write_bytes((tmp_path / METADATA_FILE).read_bytes()[:300])
    with pytest.raises(UserError, match="damaged"):
        load_records(tmp_path)


@pytest.mark.parametrize("absent_splits", [SPLITS, ["test"]])
def test_absent_pair_lists_are_derived(tmp_path, absent_splits):
    files = create_label_files("", RECORDS[:5])
    write_files(
        tmp_path,
        {name: files[name] for name in files.keys() - {f"{PAIR_LIST_DIRECTORY}/{s}_pairs.txt" for s in absent_splits}},
    )
    assert load_records(tmp_path) == RECORDS[:4]
    assert [len(load_dataset(tmp_path, tmp_path).get_pairs(split)) for split in range(3)] == [2, 1, 1]


def test_pair_lists_may_use_plus_signs_and_another_letter_case(tmp_path):
    records = [*RECORDS[:4], RECORDS[0] | {"attr": "very old"}]
    write_files(tmp_path, create_label_files("", records))
    for name, text in zip(SPLITS, ["old+car\r\nnew + hat\n\nvery old+car", "old+car", "New+Car"], strict=True):
        (tmp_path / PAIR_LIST_DIRECTORY / f"{name}_pairs.txt").write_text(text)
    assert load_records(tmp_path) == records


def test_split_spellings_are_read_and_invalid_records_are_refused(tmp_path):
    write_files(tmp_path, create_label_files(""))
    spellings = ["Training", "validation", "train ", "testing", "NA"]
    torch.save([r | {"set": name} for r, name in zip(RECORDS, spellings, strict=False)], tmp_path / METADATA_FILE)
    assert load_records(tmp_path) == RECORDS[:4]
    for change, message in [({"set": "holdout"}, "the split is 'holdout'"), ({"obj": ["car"]}, "obj must be")]:
        torch.save([RECORDS[0], RECORDS[1] | change], tmp_path / METADATA_FILE)
        with pytest.raises(UserError, match=f"record 1: {message}"):
            load_records(tmp_path)


def pack_mit_states(path, file_names, label_names):
    """Write an archive with no pair lists, in which each image file holds its index."""
    records = [record | {"image": f"old_car/{name}"} for record, name in zip(RECORDS, label_names, strict=False)]
    files = {f"release_dataset/images/old car/{name}": str(index).encode() for index, name in enumerate(file_names)}
    return write_archive(path, files | {METADATA_FILE: create_label_files("", records)[METADATA_FILE]})


def test_get_finds_names_that_windows_changed(cli, archive_directory, folders, tmp_path):
    label_names = ["?url=1.jpg", "C:%5C*.jpg", "a?.jpg", "a_.jpg"]
    colliding_archive = pack_mit_states(tmp_path / "collided.zip", ["_url=1.jpg", "C_%5C_.jpg", "a_.jpg"], label_names)
    assert "lack 1 of" in cli.get_refusal("data", "get", "mitstates", "--archive", colliding_archive)
    archive = pack_mit_states(tmp_path / "mit.zip", ["_url=1.jpg", "C_%5C_.jpg", "a?.jpg", "a_.jpg"], label_names)
    cli("data", "get", "mitstates", "--archive", archive)
    dataset = load_dataset("mitstates", folders.data)
    assert [Path(ImageReader(dataset.roots).find_path(name)).read_text() for name in dataset.images] == list("0123")


def test_get_reads_utf8_zip_names_without_the_flag(cli, archive_directory, folders, tmp_path):
    names = ["1.jpg", "2.jpg", "3.jpg"]
    archive = pack_mit_states(tmp_path / "mit.zip", [*names, "cafXX.jpg"], [*names, "café.jpg"])
    archive.write_bytes(archive.read_bytes().replace(b"cafXX", "café".encode()))
    cli("data", "get", "mitstates", "--archive", archive)
    assert (folders.data / "mit-states/images/old_car/café.jpg").read_text() == "3"
