"""An exported model gives the results of `predict`, without torch."""

import json
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from helpers import FAST_SETTINGS, TINY_CONFIG, read_rows, write_rows
from PIL import Image, ImageCms
from safetensors.torch import save_file

import czsl_cache
from czsl_cache.backbones.transforms import Preprocess
from czsl_cache.images.decoding import decode_image
from czsl_cache.inference.export import writer

example = pytest.importorskip("czsl_cache.inference.export.example")
SIZES = [(64, 56), (56, 64), (40, 40), (300, 41), (9, 500), (1000, 3)]


@pytest.fixture
def timm_tower(tmp_path):
    """The name of a small model with SigLIP's image tower: timm's transformer with attention pooling."""
    from timm.models import VisionTransformer, register_model

    @register_model
    def czsl_test_siglip(pretrained=False, num_classes=0, **_):
        network = VisionTransformer(
            32, 8, embed_dim=32, depth=2, num_heads=2, class_token=False, global_pool="map", num_classes=num_classes
        )
        network.default_cfg = {}
        torch.nn.init.normal_(network.pos_embed)
        return network

    vision = {"image_size": 32, "timm_model_name": "czsl_test_siglip", "timm_pool": "map", "timm_proj": "none"}
    config = TINY_CONFIG | {"quick_gelu": False, "vision_cfg": vision}
    (directory := tmp_path / "model").mkdir()
    torch.manual_seed(0)
    save_file(open_clip.CLIP(**config).state_dict(), directory / "open_clip_model.safetensors")
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": {}}))
    return f"open_clip:local-dir:{directory}"


def assert_export_matches(run, directory, dataset_directory):
    paths = sorted(dataset_directory.glob("images/*0.png"))
    for index, size in enumerate(SIZES):
        Image.open(paths[index]).resize(size).save(path := Path(f"resized{index}.png"))
        paths.append(path)
    model = runpy.run_path(str(directory / "predict.py"))["Model"](directory)
    predictor = czsl_cache.load_run(run)
    for path, expected in zip(paths, predictor.predict(paths, top=1, tag_novel=True), strict=True):
        actual = model.predict(path, tag_novel=True)
        assert actual["novel"] == expected["novel"]
        assert actual["predictions"][0] == pytest.approx(
            {key: expected["predictions"][0][key] for key in ("attr", "obj", "probability")}, abs=5e-3
        )
        for name, tags in expected["columns"].items():
            assert actual["columns"][name] == [pytest.approx(tag, abs=5e-3) for tag in tags]
    return model


@pytest.fixture(autouse=True)
def use_float32(monkeypatch):
    """The export is in float32, and prediction uses bfloat16 where the CPU has it."""
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict, raising=False)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)


@pytest.mark.slow
def test_clips_crop_and_pad_views_run_without_torch(cli, get_trained_run, dataset_directory):
    run = get_trained_run("best")["run"]
    assert cli.run_json("export", run, "--out", "out")["files"] == ["model.onnx", "model.json", "predict.py"]
    model = assert_export_matches(run, Path("out"), dataset_directory)
    assert model.config["inputs"] == ["crop", "pad"]
    batch = dict.fromkeys(("crop", "pad"), np.zeros((3, 32, 32, 3), np.uint8))
    assert model.session.run(["pairs"], batch)[0].shape == (3, 12)
    code = "import runpy, sys; sys.modules.update(torch=None, czsl_cache=None)\n"
    code += "runpy.run_path('out/predict.py', run_name='__main__')"
    image = dataset_directory / "images/000.png"
    output = subprocess.run([sys.executable, "-c", code, image], capture_output=True, check=True).stdout
    assert json.loads(output) == model.predict(image)

    Path("out/predict.py").write_text("edited")
    assert "edited" in cli.get_refusal("export", run, "--out", "out")
    assert "`best`" in cli.get_refusal("export", get_trained_run("zeroshot")["run"], "--out", "other")


@pytest.mark.slow
@pytest.mark.parametrize("backbone_fixture", ["timm_tower", "tiny_backbone"])
def test_the_aspect_view_takes_any_patch_grid(folders, dataset_directory, request, backbone_fixture):
    backbone = request.getfixturevalue(backbone_fixture)
    kinds = ["pooled", "layers", "spread", "grid"]
    czsl_cache.extract(dataset_directory, backbone, needs=",".join(f"aspect/{kind}" for kind in kinds))
    settings = FAST_SETTINGS["best"] | {"views": ["aspect"], "kinds": kinds}
    run = czsl_cache.train("best", dataset_directory, backbone, settings=settings)["run"]
    czsl_cache.export(run, "out")
    assert_export_matches(run, Path("out"), dataset_directory)


@pytest.mark.slow
def test_resnet18_is_exported(folders, resnet18_folders, dataset_directory):
    settings = FAST_SETTINGS["best"] | {"views": ["crop"], "kinds": ["pooled", "map"], "bottleneck": 4}
    run = czsl_cache.train("best", dataset_directory, "resnet18", settings=settings, folders=resnet18_folders)["run"]
    czsl_cache.export(run, "out")
    assert_export_matches(run, Path("out"), dataset_directory)


@pytest.mark.slow
def test_a_model_that_fails_verification_is_not_written(cli, get_trained_run, monkeypatch):
    monkeypatch.setattr(writer, "MAX_PROBABILITY_ERROR", -1)
    assert "differ" in cli("export", get_trained_run("best")["run"], "--out", "out", status=1).err
    assert list(Path("out").iterdir()) == []


@pytest.mark.parametrize("interrupted_name", ["model.onnx", "predict.py", "model.json"])
def test_an_interrupted_export_never_leaves_the_labels_of_another_model(
    cli, get_trained_run, monkeypatch, interrupted_name
):
    Path("out").mkdir()
    for name in ("model.onnx", "predict.py", "model.json"):
        Path("out", name).write_text("old")
    rename_file = Path.replace

    def interrupt_rename(path, target):
        if target.name == interrupted_name:
            raise KeyboardInterrupt
        return rename_file(path, target)

    monkeypatch.setattr(writer, "_write_onnx", lambda *arguments: arguments[-1].write_text("new"))
    monkeypatch.setattr(writer, "_verify_onnx", lambda *arguments: 0.0)
    command = ["export", get_trained_run("best")["run"], "--out", "out", "--overwrite"]
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", interrupt_rename)
        cli(*command, status=1)
    assert not Path("out/model.json").exists()
    cli(*command)
    assert Path("out/model.onnx").read_text() == "new" and "columns" in Path("out/model.json").read_text()


@pytest.mark.parametrize("mode", ["shortest", "longest", "squash"])
@pytest.mark.parametrize(("size", "resize"), [(32, 32), (32, 37), ((24, 40), (28, 46))])
def test_the_scripts_views_equal_the_products(mode, size, resize):
    preprocess = replace(Preprocess(size, (), (), "bicubic", resize), resize_mode=mode, fill=(1, 2, 3), patch_size=4)
    config = json.loads(json.dumps(writer.describe_preprocessing(preprocess)))
    views = ["aspect", "crop", "pad"]
    for width, height in SIZES:
        image = Image.fromarray(np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8))
        for view, expected in zip(views, writer.render_inputs(preprocess, image, views), strict=True):
            np.testing.assert_array_equal(example.render_view(image, view, config), expected)


@pytest.mark.parametrize(
    ("mode", "suffix"), [("RGB", "jpg"), ("CMYK", "jpg"), ("RGBA", "png"), ("P", "gif"), ("I;16", "png")]
)
def test_the_script_decodes_as_the_product_does(tmp_path, mode, suffix):
    samples = np.random.default_rng(0).integers(65536, size=(200, 300, 4), dtype=np.uint16)
    image = (
        Image.fromarray(samples[..., 0]) if mode == "I;16" else Image.fromarray(samples.astype(np.uint8)).convert(mode)
    )
    (exif := Image.Exif())[274] = 6
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("LAB")).tobytes()
    image.save(path := tmp_path / f"image.{suffix}", exif=exif, icc_profile=profile)
    np.testing.assert_array_equal(example.open_image(path, 96), decode_image(path.read_bytes(), 96))


def test_the_size_limit_counts_the_pairs_text_features(cli, get_trained_run, monkeypatch):
    monkeypatch.setattr(writer, "MAX_MODEL_BYTES", 1000)  # 12 pairs need 336 bytes without their text features.
    monkeypatch.setattr(writer, "TagGraph", None)
    assert "is for its 12 pairs" in cli.get_refusal("export", get_trained_run("best")["run"], "--out", "model")
    assert not Path("model").exists()


@pytest.mark.slow
def test_a_run_with_one_labelled_column_and_one_without_labels(cli, dataset_directory, tiny_backbone):
    images = dataset_directory / "images"
    labels = read_rows(dataset_directory / "labels.csv")
    write_rows("table.csv", [{"Photo": Path(row["image"]).name, "Shape": row["obj"]} for row in labels])
    czsl_cache.init_data("table.csv", images=images, obj_column="Shape", values={"Colour": "red,green"})
    czsl_cache.extract("dataset.toml", tiny_backbone, needs="best")
    czsl_cache.train("best", "dataset.toml", settings=FAST_SETTINGS["best"], out="run")
    czsl_cache.export("run", "exported")
    actual = runpy.run_path("exported/predict.py")["Model"](Path("exported")).predict(images / "000.png", True)
    (expected,) = czsl_cache.predict("run", images / "000.png", tag_novel=True)
    assert actual["predictions"] == expected["predictions"] == []
    for name in ("Shape", "Colour"):
        assert actual["columns"][name][0] == pytest.approx(expected["columns"][name][0], abs=0.03)
