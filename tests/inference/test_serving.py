"""Prediction from memory, from threads and processes, as a stream, and with new words."""

import io
import json
import multiprocessing
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ATTRS, FAST_SETTINGS, read_rows, write_rows
from PIL import Image
from safetensors.torch import load_file, save_file

import czsl_cache
from czsl_cache import UserError
from czsl_cache.artifacts.run import Run
from czsl_cache.backbones.checkpoint import Checkpoint
from czsl_cache.backbones.registry import load_backbone
from czsl_cache.backbones.restoring import RestoredClip, restore_backbone
from czsl_cache.backbones.text import TextTower
from czsl_cache.inference import session as session_module
from czsl_cache.inference.inputs import decode_sources, list_sources
from czsl_cache.inference.tables import create_prediction_table
from czsl_cache.tagging.model import TagModel

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def run(get_trained_run):
    return get_trained_run("best")["run"]


@pytest.fixture(scope="module")
def predictor(run):
    return czsl_cache.load_run(run)


@pytest.fixture(scope="module")
def backbone(tiny_backbone):
    return load_backbone(tiny_backbone)


@pytest.fixture(scope="module")
def paths(dataset_directory):
    return sorted(dataset_directory.glob("images/*0.png"))


def get_probabilities(results):
    return [pair["probability"] for result in results for pair in result["predictions"]]


def decode_pixels(backbone, images):
    return np.stack([views[0] for _, views in decode_sources(list_sources(images), backbone.preprocess, ["pad"])])


def create_samples(*shape, maximum=255, dtype=np.uint8):
    return np.random.default_rng(0).integers(maximum + 1, size=shape).astype(dtype)


@pytest.mark.parametrize(
    ("name", "samples"),
    [
        ("rgb.png", create_samples(20, 30, 3)),
        ("rgba.png", create_samples(20, 30, 4)),
        ("grey-alpha.png", create_samples(20, 30, 2)),
        ("grey.png", create_samples(20, 30)),
        ("mask.png", create_samples(20, 30, maximum=1, dtype=bool)),
        ("16-bit.png", create_samples(20, 30, maximum=65535, dtype=np.uint16)),
        ("12-bit.tif", create_samples(20, 30, maximum=4095, dtype=np.uint16)),
        ("float.tif", create_samples(20, 30, dtype=np.float32) / 255),
    ],
)
def test_every_input_type_gives_the_pixels_of_the_file(backbone, tmp_path, name, samples):
    Image.fromarray(samples).save(path := tmp_path / name)
    content = path.read_bytes()
    (loaded := Image.open(path)).load()
    sources = [content, bytearray(content), io.BytesIO(content), Image.open(io.BytesIO(content)), loaded]
    for source in [*sources, Image.fromarray(samples), samples, torch.from_numpy(samples)]:
        np.testing.assert_array_equal(decode_pixels(backbone, source), decode_pixels(backbone, path))


def test_a_pil_image_has_the_orientation_and_the_reduced_decoding_of_its_file(backbone, tmp_path):
    (exif := Image.Exif())[274] = 6
    for name, size in ("small.jpg", (30, 20)), ("large.jpg", (600, 400)):
        Image.fromarray(create_samples(*size[::-1], 3)).save(path := tmp_path / name, exif=exif)
        with Image.open(path) as image:
            np.testing.assert_array_equal(decode_pixels(backbone, image), decode_pixels(backbone, path))
            assert np.asarray(image).shape[1::-1] == size
            if name == "small.jpg":
                np.testing.assert_array_equal(decode_pixels(backbone, image), decode_pixels(backbone, path))
                assert (decode_pixels(backbone, np.asarray(image)) != decode_pixels(backbone, path)).any()


def test_an_iterator_may_close_or_overwrite_what_it_yielded(backbone, paths):
    def generate_images():
        buffer = np.empty((56, 64, 3), np.uint8)
        for path in paths:
            with Image.open(path) as image:
                yield image
                buffer[:] = np.asarray(image)
            yield buffer

    np.testing.assert_array_equal(
        decode_pixels(backbone, generate_images()), decode_pixels(backbone, paths).repeat(2, 0)
    )


def test_a_batch_array_gives_the_results_of_its_files(predictor, paths):
    results = predictor.predict(np.stack([np.asarray(Image.open(path)) for path in paths]) / 255)
    assert get_probabilities(results) == get_probabilities(predictor.predict(paths)) != []
    assert results[1]["image"] == "<image 1>"
    assert predictor.predict([]) == []


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.zeros((3, 20, 30), np.uint8), "leading channel axis"),
        (np.zeros(20, np.uint8), "shape"),
        (np.full((20, 30, 3), 200.0), "white level"),
        (np.full((20, 30, 3), -1.5), "normalisation"),
        (np.full((20, 30, 3), np.nan), "nan"),
        (np.zeros((20, 30, 3), np.int64), "int64"),
        (np.zeros((0, 30, 3), np.uint8), "empty"),
        (b"no image", "not an image"),
        (None, "NoneType"),
    ],
)
def test_an_ambiguous_or_invalid_image_is_refused(predictor, source, message):
    with pytest.raises(UserError, match=f"<image 0>.*{message}"):
        predictor.predict(source)


def test_threads_with_different_options_get_the_serial_results(run, predictor, paths):
    options = [
        {"bias": float(index), "pairs": [("red", "star"), (ATTRS[1 + index % 3], "circle")]} for index in range(8)
    ]
    shared = czsl_cache.load_run(run)
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(lambda arguments: shared.predict(paths[:3], **arguments), options))
    assert results == [predictor.predict(paths[:3], **arguments) for arguments in options]


def test_a_pickle_is_small_and_reloads_the_run_once(run, paths, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, "run")
    expected = (predictor := czsl_cache.load_run("run")).predict(paths[0])
    assert len(content := pickle.dumps(predictor)) < 1000
    monkeypatch.chdir(tmp_path / "run")
    assert pickle.loads(content).predict(paths[0]) == expected
    monkeypatch.setattr(session_module, "load_final_model", None)
    assert pickle.loads(content).predict(paths[0]) == expected


def test_a_pickle_refuses_a_replaced_run(run, get_trained_run, paths, tmp_path):
    content = pickle.dumps(czsl_cache.load_run(shutil.copytree(run, tmp_path / "run")))
    shutil.copytree(get_trained_run("zeroshot")["run"], tmp_path / "run", dirs_exist_ok=True)
    with pytest.raises(UserError, match="changed after the predictor was loaded"):
        pickle.loads(content).predict(paths[0])


def test_iterator_consumes_an_infinite_input_lazily(run, paths):
    predictor = czsl_cache.load_run(run, device="cpu")  # A GPU's batches are larger.
    content = paths[0].read_bytes()
    counter = count()
    results = predictor.iterate_predictions(content for _ in counter)
    assert len(list(islice(results, 20))) == 20 and next(counter) < 200


def test_a_missing_file_does_not_end_an_iterator(predictor, paths):
    results = predictor.iterate_predictions(iter([paths[0], "absent.png", paths[1]]), skip_unreadable=True)
    assert ["error" in result for result in results] == [False, True, False]


@pytest.mark.slow
def test_worker_processes_give_the_parents_results(predictor, paths):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        results = [result for (result,) in executor.map(predictor.predict, paths[:2])]
    assert get_probabilities(results) == pytest.approx(get_probabilities(predictor.predict(paths[:2])), abs=5e-3)


def test_an_unreadable_image_keeps_the_other_results(cli, run, predictor, dataset_copy):
    (dataset_copy / "images/zzz.png").write_text("no image")
    output = cli("predict", run, dataset_copy, "--out", "out.csv", "--top", 1, "--json", status=2)
    assert "zzz.png" in output.err and "out.partial.csv" in output.err and not Path("out.csv").exists()
    assert len(read_rows("out.partial.csv")) == len(json.loads(output.out)) == 97
    with pytest.raises(UserError) as raised:
        predictor.predict([b"no image", dataset_copy / "images/000.png"])
    assert ["error" in result for result in pickle.loads(pickle.dumps(raised.value)).results] == [True, False]


def test_an_interrupt_keeps_the_rows_and_the_previous_output(cli, run, dataset_directory, monkeypatch):
    arguments = ["predict", run, dataset_directory, "--out", "out.csv", "--top", 1, "--device", "cpu"]
    cli(*arguments)
    previous = read_rows("out.csv")
    encode_views = session_module.InferenceSession.encode_views
    counter = count()

    def interrupt_third_batch(*arguments):
        if next(counter) == 2:
            raise KeyboardInterrupt
        return encode_views(*arguments)

    monkeypatch.setattr(session_module.InferenceSession, "encode_views", interrupt_third_batch)
    cli(*arguments, status=1)
    partial = read_rows("out.partial.csv")
    assert read_rows("out.csv") == previous and partial == previous[: len(partial)] != []


def test_the_terminal_shows_every_row(cli, run, dataset_directory):
    assert cli("predict", run, dataset_directory, "--tag-novel").out.count(".png") == 96 * 3


def test_prediction_reads_no_text_weights_and_builds_no_library_model(run, paths, monkeypatch):
    read_tensor = Checkpoint.read_tensor
    names = []

    def record_name(self, name, **options):
        names.append(name)
        return read_tensor(self, name, **options)

    monkeypatch.setattr(Checkpoint, "read_tensor", record_name)
    monkeypatch.setattr(RestoredClip, "visual", None)
    monkeypatch.setattr("open_clip.create_model_from_pretrained", None)
    assert czsl_cache.load_run(run).predict(paths[0])[0]["predictions"]
    assert {name for name in names if not name.startswith("visual.")} == {"logit_scale"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_restored_backbone_equals_the_librarys(tiny_backbone, tmp_path, dtype):
    directory = Path(shutil.copytree(tiny_backbone.rpartition(":")[2], tmp_path / "model"))
    weights = load_file(path := directory / "open_clip_model.safetensors")
    save_file({name: tensor.to(dtype) for name, tensor in weights.items()}, path)
    expected = load_backbone(name := f"open_clip:local-dir:{directory}")
    actual = restore_backbone(name, expected.identity)
    assert isinstance(actual, RestoredClip) == (dtype != torch.bfloat16)
    assert (actual.identity, actual.spec, actual.preprocess) == (
        expected.identity,
        expected.spec,
        expected.preprocess,
    )
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(actual.compute_reference(images), expected.compute_reference(images), rtol=0, atol=1e-4)
    torch.testing.assert_close(
        *(b.create_text_tower(CPU, torch.float32).encode_texts(["red"]) for b in (actual, expected))
    )


def test_other_backbone_weights_are_refused(run, tiny_backbone, tmp_path):
    source = tiny_backbone.rpartition(":")[2]
    directory = shutil.copytree(source, tmp_path / "model")
    record = Path(shutil.copytree(run, tmp_path / "run"), "run.json")
    record.write_text(record.read_text().replace(source, str(directory)))
    predictor = czsl_cache.load_run(record.parent)
    checkpoint = Checkpoint(directory / "open_clip_model.safetensors")
    weights = load_file(checkpoint.path)
    save_file(weights | {"text_projection": -weights["text_projection"]}, checkpoint.path)
    with pytest.raises(UserError, match="other weights"):
        czsl_cache.load_run(record.parent)
    with pytest.raises(UserError, match="changed after its digest"):
        predictor.predict(Image.new("RGB", (8, 8)))


def test_a_novel_image_gets_tags_only_on_request(cli, run, paths):
    shutil.copy(paths[0], "a.png")
    (in_distribution,) = cli.run_json("predict", run, "a.png")
    assert not in_distribution["novel"] and all(in_distribution["columns"].values())
    model = TagModel.read(Run.read(Path(run)))
    run = Path(shutil.copytree(run, "sensitive"))
    replace(model, novelty=model.novelty._replace(scale=np.array(1e4))).write(Run.read(run))
    (novel,) = cli.run_json("predict", run, "a.png")
    score = novel.pop("novelty")
    assert score > 1 >= in_distribution["novelty"]
    assert novel == {
        "image": "a.png", "predictions": [], "attrs": [], "objs": [], "columns": {"obj": [], "attr": []}, "novel": True
    }  # fmt: skip
    assert "--tag-novel" in cli("predict", run, "a.png", "--out", "out.csv").err
    (row,) = read_rows("out.csv")
    assert (row["note"], float(row["novelty"])) == ("unlike the training images", pytest.approx(score, abs=1e-4))
    (tagged,) = cli.run_json("predict", run, "a.png", "--tag-novel")
    assert tagged == in_distribution | {"novel": True, "novelty": score}


@pytest.fixture
def catalogue_run(cached_cli, dataset_directory, tiny_backbone):
    """A run whose columns are Shape, Colour, and the multi-label `note`."""
    rows = [
        {"Photo": Path(row["image"]).name, "Shape": row["obj"], "Colour": row["attr"], "set": row["set"]}
        | {"note": "flat;round" if row["obj"] == "circle" else "flat"}
        for row in read_rows(dataset_directory / "labels.csv")
    ]
    columns = ["--image-column", "Photo", "--obj-column", "Shape", "--attr-column", "Colour", "--attr-column", "note"]
    table = write_rows("table.csv", rows)
    images = dataset_directory / "images"
    cached_cli("data", "init", table, "--images", images, *columns, "--out", "dataset.toml")
    return czsl_cache.train("best", "dataset.toml", tiny_backbone, settings=FAST_SETTINGS["best"] | {"epochs": 6})[
        "run"
    ]


def test_json_and_csv_have_every_label_column(cli, catalogue_run, paths):
    results = cli.run_json("predict", catalogue_run, *paths, "--out", "out.csv", "--tag-novel")
    for result, row in zip(results, read_rows("out.csv"), strict=True):
        assert list(row)[:3] == ["image", "Shape", "Shape_probability"] and "probability" not in row
        assert list(result["columns"]) == ["Shape", "Colour", "note"]
        for title, tags in zip(("Shape", "Colour", "tag_note"), result["columns"].values(), strict=True):
            assert row[title].split(";") == [tag["label"] for tag in tags]
            assert all(tag.keys() == {"label", "probability"} for tag in tags)
            assert tags == sorted(tags, key=lambda tag: -tag["probability"])
    assert max(len(result["columns"]["note"]) for result in results) == 2
    assert f"Shape: {results[0]['columns']['Shape'][0]['label']} 0." in cli("predict", catalogue_run, paths[0]).out

    Path("pairs.csv").write_text("Shape,Colour\nstar,red\nstar,purple\n")
    (result,) = cli.run_json("predict", catalogue_run, paths[0], "--pairs", "pairs.csv", "--tag-novel")
    assert len(result["predictions"]) == 2 and result["columns"]["Shape"][0]["label"] == "star"
    assert [tag["label"] for tag in result["columns"]["note"]] == [t["label"] for t in results[0]["columns"]["note"]]


def test_a_target_precision_only_removes_tags(cli, run, paths):
    unfiltered = cli.run_json("predict", run, *paths)
    low_target_output, high_target_output = (
        cli("predict", run, *paths, "--json", "--target-precision", value) for value in (0.01, 0.999)
    )
    for result, expected in zip(json.loads(low_target_output.out), unfiltered, strict=True):
        assert result["predictions"] in ([], expected["predictions"][:1])
        assert all(tags in ([], expected["columns"][name]) for name, tags in result["columns"].items())
    assert any(any(result["columns"].values()) for result in json.loads(low_target_output.out))
    assert not any(r["predictions"] or any(r["columns"].values()) for r in json.loads(high_target_output.out))
    assert "so they get no tags: obj, attr" in high_target_output.err
    assert "below 1" in cli.get_refusal("predict", run, paths[0], "--target-precision", 90)


def test_a_row_has_the_tags_that_remain_without_a_pair():
    columns = {"obj": [{"label": "star", "probability": 0.91234}], "attr": []}
    table = create_prediction_table(list(columns))
    (row,) = table.format_rows(
        {"image": "a.png", "predictions": [], "columns": columns, "novel": False, "novelty": 0.5}
    )
    cells = {title: cell for title, cell in zip(table.header, row, strict=True) if cell}
    assert cells == {"image": "a.png", "obj": "star", "obj_probability": "0.9123", "novelty": 0.5}


@pytest.mark.parametrize("head", ["best", "csp"])
def test_new_words_are_marked_and_keep_the_ratios_of_known_pairs(get_trained_run, paths, head):
    predictor = czsl_cache.load_run(get_trained_run(head)["run"])
    known = [("red", "circle"), ("green", "star")]
    new = {("purple", "star"): ["purple"], ("red", "cube"): ["cube"], ("purple", "cube"): ["purple", "cube"]}
    (expected,), (result,) = (
        predictor.predict(paths[0], 9, pairs, tag_novel=True) for pairs in (known, [*known, *new])
    )
    assert {(p["attr"], p["obj"]): p["new_words"] for p in result["predictions"] if "new_words" in p} == new
    assert sum(get_probabilities([result])) == pytest.approx(1)
    known_probabilities = np.array([pair["probability"] for pair in result["predictions"] if "new_words" not in pair])
    assert known_probabilities / known_probabilities.sum() == pytest.approx(get_probabilities([expected]), rel=1e-3)
    (result,) = predictor.predict(paths[0], pairs=[("purple", "star")], tag_novel=True)
    assert result["columns"]["attr"] == [{"label": "purple", "probability": 1, "new_word": True}]


def test_new_word_ranks_first_on_the_images_that_match_its_prompt(predictor, paths, monkeypatch):
    embeddings = predictor.embed_images([paths[0], paths[-1]])
    direction = embeddings[0] - embeddings[1]

    def encode_texts(_tower, texts):
        return torch.stack([direction * (10 / direction.square().sum()) * ("purple" in text) for text in texts])

    monkeypatch.setattr(TextTower, "encode_texts", encode_texts)
    results = predictor.predict([paths[0], paths[-1]], pairs=[("red", "star"), ("purple", "star")], tag_novel=True)
    assert [result["predictions"][0]["attr"] for result in results] == ["purple", "red"]


def test_new_words_in_a_file(cli, run, get_trained_run, paths):
    Path("pairs.txt").write_text("navy blue cube\ngren star\nred velvet, circle\n")
    arguments = [paths[0], "--pairs", "pairs.txt"]
    assert "'gren' (did you mean 'green'?)" in cli("predict", run, *arguments, "--out", "out.csv").err
    pairs = {(row["attr"], row["obj"]) for row in read_rows("out.csv") if "new word" in row["note"]}
    assert pairs == {("Navy Blue", "cube"), ("gren", "star"), ("red velvet", "circle")}
    for options in (arguments[1:], ["--bias", 2]):
        message = cli.get_refusal("predict", run, paths[0], *options, "--target-precision", 0.9)
        assert f"--target-precision cannot be combined with {options[0]}" in message
    message = cli.get_refusal("predict", get_trained_run("scd")["run"], *arguments)
    assert "no text tower" in message and "line 2: gren star (did you mean 'green'?)" in message
    Path("pairs.txt").write_text("red velvet circle\n")
    assert "with a comma" in cli.get_refusal("predict", run, *arguments)
