"""Training the image tower with a head, and using the run as a backbone."""

import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import FAST_SETTINGS, TRAINED, create_model_and_batch, create_test_model, save_timm_architecture
from PIL import Image
from safetensors.torch import load_file, save_file

import czsl_cache
from czsl_cache import UserError
from czsl_cache.backbones.registry import load_backbone
from czsl_cache.backbones.tuning import TUNED_WEIGHTS_FILE, Tuning
from czsl_cache.images.augmentation import render_augmented_view
from czsl_cache.images.views import Geometry
from czsl_cache.storage.tensors import read_tensors, write_tensors
from czsl_cache.training import finetune, loop

FEW_STEPS = {"epochs": 1, "max_steps": 3, "batch_size": 8, "finetune_lr": 0.01}


@pytest.fixture(scope="module")
def tiny_vit(tmp_path_factory):
    torch.manual_seed(0)
    arguments = {"depth": 2, "embed_dim": 16, "num_heads": 2, "img_size": 64}
    return save_timm_architecture(tmp_path_factory.mktemp("tiny") / "vit", "vit_tiny_patch16_224", arguments)


@pytest.fixture
def train(folders, dataset_directory, tiny_backbone):
    """Return a function that fine-tunes a head, on an empty cache."""

    def train_head(head="csp", backbone=tiny_backbone, out="run", options=None, **settings):
        settings = FAST_SETTINGS[head] | FEW_STEPS | {"finetune": "lora"} | settings
        return czsl_cache.train(head, dataset_directory, backbone, settings=settings, out=out, **options or {})

    return train_head


def read_update(directory):
    return Tuning.read(Path(directory) / TUNED_WEIGHTS_FILE).updates[-1]


@pytest.mark.parametrize("head, mode", [*((head, "lora") for head in TRAINED), ("ulao", "last"), ("best", "all")])
def test_every_head_trains_the_tower_of_clip(train, head, mode, dataset_directory):
    result = train(head, finetune=mode)
    assert czsl_cache.evaluate("run").items() >= result["test"]["closed"].items()
    assert len(czsl_cache.predict("run", dataset_directory / "images/000.png")[0]["predictions"]) == 3
    if mode == "lora":
        update = read_update("run")
        assert {name.rpartition(".")[2] for name in update} == {"down", "up"}
        assert len(update) == 2 * 4 * 2  # Blocks × matrices × factors.
        assert all(tensor.any() for tensor in update.values())


@pytest.mark.parametrize("mode", ["lora", "last", "all"])
def test_best_trains_a_transformer_of_timm_on_images_of_mixed_shapes(folders, dataset_copy, tiny_vit, mode):
    for path in sorted((dataset_copy / "images").iterdir())[::3]:
        Image.open(path).resize((40, 90)).save(path)
    settings = FAST_SETTINGS["best"] | FEW_STEPS | {"finetune": mode, "precision": "float32"}
    epochs = []
    result = czsl_cache.train("best", dataset_copy, tiny_vit, settings=settings, out="run", on_epoch=epochs.append)
    # The epoch was scored through the training tower, and the result from the merged network's cached features.
    assert result["val"]["closed"]["attr"] == pytest.approx(epochs[0]["val/attr"], abs=5)
    assert any(name.startswith("blocks.0.") for name in read_update("run")) == (mode != "last")


@pytest.mark.parametrize("backbone_name", ["tiny_backbone", "tiny_vit"])
def test_the_untrained_source_gives_the_cached_features_of_each_view(request, backbone_name, folders, dataset_copy):
    backbone = request.getfixturevalue(backbone_name)
    Image.open(dataset_copy / "images/001.png").resize((40, 90)).save(dataset_copy / "images/001.png")
    czsl_cache.extract(dataset_copy, backbone, needs="best", precision="float32")
    frozen, _ = create_test_model("best", dataset_copy, backbone, folders)
    adapted, _ = create_test_model("best", dataset_copy, backbone, folders, finetune="lora", precision="float32")
    rows = np.array([5, 1, 0, 40])
    expected = {name: values.float() for name, values in frozen.source.load_features(rows).items()}
    torch.testing.assert_close(adapted.source.load_features(rows), expected, rtol=2e-3, atol=2e-3)


def test_a_run_serves_as_a_backbone_for_other_heads_and_for_further_tuning(train, dataset_directory, tiny_backbone):
    first = train(out="first")
    czsl_cache.extract(dataset_directory, "first", needs=["zeroshot", "ulao"])
    tuned = czsl_cache.read_features(dataset_directory, "first")["features"]
    image = Image.open(dataset_directory / "images/000.png").convert("RGB")
    features = {}
    for name in ("first", tiny_backbone):
        backbone = load_backbone(name)
        features[name] = backbone.compute_reference(backbone.transform_image(image)[None])[0].numpy()
    np.testing.assert_allclose(tuned[0], features["first"], atol=0.05)
    assert not np.allclose(tuned[0], features[tiny_backbone], atol=0.05)

    cached = czsl_cache.train("ulao", dataset_directory, "first", settings=FAST_SETTINGS["ulao"], out="cached")
    assert cached["backbone"] == first["backbone"]
    second = train(backbone="first", out="second", finetune="last")
    assert second["backbone"] != first["backbone"]
    assert len(Tuning.read(Path("second") / TUNED_WEIGHTS_FILE).updates) == 2
    shutil.rmtree("first")
    shutil.rmtree("cache")
    for run in ("cached", "second"):
        assert len(czsl_cache.load_run(run).predict(image)[0]["predictions"]) == 3


def test_a_fine_tuned_run_does_not_change_the_default_backbone(train, dataset_directory, tiny_backbone):
    czsl_cache.extract(dataset_directory, tiny_backbone, needs="csp")
    first = train(backbone=None, out="first")
    assert train(backbone=None, out="second")["backbone"] == first["backbone"]
    assert czsl_cache.train("csp", settings=FAST_SETTINGS["csp"])["backbone"] == tiny_backbone
    assert {row["backbone"] for row in czsl_cache.list_runs(["first", "second"])} == {tiny_backbone}
    czsl_cache.train("zeroshot", out="frozen")
    names = [row["name"] for row in czsl_cache.list_runs(["first", "frozen"], sort="given")]
    assert names == ["csp, finetune=lora", "zeroshot"]


def test_a_directory_of_seeds_is_no_backbone(train):
    train(options={"seeds": [0, 1]})
    with pytest.raises(UserError, match=r"such as run.seed-0"):
        load_backbone("run")


def test_changed_pretrained_weights_are_refused(train, tiny_backbone, tmp_path):
    directory = shutil.copytree(tiny_backbone.rpartition(":")[2], tmp_path / "model")
    train(backbone=f"open_clip:local-dir:{directory}")
    path = directory / "open_clip_model.safetensors"
    save_file({name: weight + 1 for name, weight in load_file(path).items()}, path)
    with pytest.raises(UserError, match="other weights"):
        czsl_cache.load_run("run")


def test_imported_features_cannot_be_fine_tuned(folders, dataset_directory):
    images = [f"images/{path.name}" for path in (dataset_directory / "images").iterdir()]
    np.savez("own.npz", image=images, pooled=np.random.default_rng(0).normal(size=(len(images), 8)))
    czsl_cache.import_embeddings("own.npz", dataset_directory, "own")
    with pytest.raises(UserError, match="only imported features"):
        czsl_cache.sweep("best", dataset_directory, "own", space={"finetune": ["none", "lora"]})


@pytest.mark.parametrize("has_frozen_weights", [False, True])
def test_an_interrupted_run_resumes_to_the_same_weights(train, monkeypatch, has_frozen_weights):
    settings = {"epochs": 2, "finetune": "last", "average": True}
    train(out="expected", **settings)
    with pytest.raises(KeyboardInterrupt):
        train(options={"on_epoch": Mock(side_effect=KeyboardInterrupt)}, **settings)
    path = Path("run/checkpoint.safetensors")
    tensors, epochs = read_tensors(path)
    assert not any("resblocks.0." in name for name in tensors)
    if has_frozen_weights:  # As a checkpoint of format 2 has.
        frozen = {f"{part}/network.conv1.weight": torch.zeros(1) for part in ("head", "best")}
        write_tensors(path, tensors | frozen, epochs)
    train_epoch = Mock(wraps=loop._train_epoch)
    monkeypatch.setattr(loop, "_train_epoch", train_epoch)
    train(options={"resume": True}, **settings)
    assert train_epoch.call_count == 1
    torch.testing.assert_close(read_update("run"), read_update("expected"), rtol=0, atol=0)


def test_recomputing_activations_changes_no_gradient(folders, dataset_directory, tiny_backbone, monkeypatch):
    recompute = Mock(wraps=finetune.checkpoint)
    monkeypatch.setattr(finetune, "checkpoint", recompute)

    def compute_gradients(**settings):
        recompute.reset_mock()
        settings |= {"finetune": "lora", "precision": "float32", "batch_size": 40, "word_dropout": 0}
        model, batch = create_model_and_batch("csp", dataset_directory, tiny_backbone, folders, **settings)
        model.compute_losses(batch)["loss"].backward()
        return {name: parameter.grad for name, parameter in model.module.named_parameters()}, recompute.call_count

    expected, recomputed_count = compute_gradients()
    assert recomputed_count == 0
    gradients, recomputed_count = compute_gradients(finetune_checkpointing=True)
    assert recomputed_count == 3
    torch.testing.assert_close(gradients, expected, rtol=1e-3, atol=1e-5)

    image_bytes = 2 * 17 * 64 * (12 + 18 * 4)
    monkeypatch.setattr(finetune, "HOST_ACTIVATION_BYTES", 10 * image_bytes)
    gradients, recomputed_count = compute_gradients()
    assert recomputed_count == 3  # Of four chunks, the last is kept.
    torch.testing.assert_close(gradients, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("keep", ["best", "all"])
def test_a_sweep_varies_fine_tuning_without_a_cache(folders, dataset_directory, tiny_backbone, keep):
    space = {"finetune": ["lora", "last"], "prior": [0.0, 1.0]}
    settings = FAST_SETTINGS["best"] | FEW_STEPS | {"views": ["crop"], "precision": "float32"}
    result = czsl_cache.sweep("best", dataset_directory, tiny_backbone, settings=settings, space=space, keep=keep)
    assert [trial["state"] for trial in result["trials"]] == ["complete"] * 4
    runs = result.get("runs", [result["winner"]])
    assert len(runs) == (4 if keep == "all" else 1)
    assert all(read_update(run["run"]) for run in runs)


@pytest.mark.parametrize(
    "head, settings, message",
    [
        ("csp", {"lora_rank": 4}, "`finetune` is 'none'"),
        ("csp", {"finetune": "all", "finetune_blocks": 1}, "`finetune` is 'all'"),
        ("zeroshot", {"finetune": "lora"}, "a setting of a trained head"),
    ],
)
def test_settings_without_an_effect_are_refused(head, settings, message, cached_cli, dataset_directory, tiny_backbone):
    with pytest.raises(UserError, match=message):
        czsl_cache.train(head, dataset_directory, tiny_backbone, settings=settings)


@pytest.mark.parametrize("view", ["crop", "pad", "aspect"])
@pytest.mark.parametrize("augmentation", ["perspective", "crop"])
def test_an_augmentation_depends_on_its_seed_and_keeps_the_background(view, augmentation):
    geometry = Geometry((32, 32), "bicubic", 32, "shortest", (0, 0, 0), patch_size=8)
    image = Image.new("RGB", (60, 45), "white")
    image.paste("red", (22, 15, 30, 30))
    rendered = [render_augmented_view(geometry, image, view, augmentation, seed) for seed in [0, *range(20)]]
    np.testing.assert_array_equal(rendered[0], rendered[1])
    assert len({pixels.tobytes() for pixels in rendered}) == 20
    assert all(pixels[..., 0].min() > 200 for pixels in rendered)  # No black corner.
    columns = [(pixels[..., 1] < 100).nonzero()[1].mean() / pixels.shape[1] for pixels in rendered]
    assert min(columns) < 0.45 and max(columns) > 0.55  # Some are flipped.
