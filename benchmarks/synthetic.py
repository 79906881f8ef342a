"""Random weights, labels, features and images with the sizes of the public data sets."""

import io
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from czsl_cache import Folders
from czsl_cache.backbones.clip import Clip
from czsl_cache.backbones.registry import load_backbone
from czsl_cache.backbones.timm_models import Timm
from czsl_cache.cache.indexing import ImageIndex, update_manifest
from czsl_cache.cache.labelled import load_indexed_dataset
from czsl_cache.cache.shards import collect_keys
from czsl_cache.cache.store import Feature, Store, list_stores
from czsl_cache.data.dataset import SPLITS, Dataset
from czsl_cache.data.loading import load_dataset
from czsl_cache.data.schema import LabelSchema
from czsl_cache.data.shapes import draw_image
from czsl_cache.storage.tables import write_csv
from czsl_cache.training.requirements import get_required_features


class DatasetSize(NamedTuple):
    attr_count: int
    obj_count: int
    seen_count: int
    unseen_count: int
    split_sizes: tuple[int, int, int]


LARGE_DATASET = "UT-Zappos × 10"
DATASET_SIZES = {
    "UT-Zappos": DatasetSize(16, 12, 83, 18, (22_998, 3_214, 2_914)),
    "MIT-States": DatasetSize(115, 245, 1_262, 400, (30_338, 10_420, 12_995)),
    "C-GQA": DatasetSize(413, 674, 5_592, 923, (26_920, 7_280, 5_098)),
    LARGE_DATASET: DatasetSize(16, 12, 83, 18, (229_980, 32_140, 29_140)),
}
HEAD_FEATURES = {
    "ulao": [Feature("crop", kind) for kind in ("pooled", "layers", "spread")],
    "best": [Feature(view, kind) for view in ("crop", "pad") for kind in ("pooled", "layers", "spread")],
    "scd": [Feature(view, "map") for view in ("crop", "aug0", "aug1")],
}

CATALOGUE_COLUMNS = {
    "Type": ["Boots.Ankle", "Boots.Knee.High", *(f"Type{index}" for index in range(18))],
    "Material": ["Suede", *(f"Material{index}" for index in range(15))],
    "Height": [f"Height{index}" for index in range(7)],
    "Closure": [f"Closure{index}" for index in range(18)],
}
"""The object column, then the attribute columns. `Height` has blank cells, and `Closure` is multi-label."""


def create_random_clip(model: str) -> Clip:
    import open_clip

    config = open_clip.get_model_config(f"{model}-quickgelu")
    network: Any = open_clip.CLIP(**config)
    open_clip.set_model_preprocess_cfg(network, asdict(open_clip.transform.PreprocessCfg()))
    network.logit_scale.data.fill_(np.log(100))
    return Clip("clip-vit-l14", network, config)


def create_random_resnet() -> Timm:
    import timm

    return Timm("resnet18", timm.create_model("resnet18.tv_in1k", num_classes=0))


def create_schema(attr_count: int, obj_count: int) -> LabelSchema:
    return LabelSchema([f"a{index}" for index in range(attr_count)], [f"o{index}" for index in range(obj_count)])


def _write_dataset(directory: Path, name: str, keys: np.ndarray) -> None:
    """Write a data set's labels, and a manifest with `keys`."""
    size = DATASET_SIZES[name]
    rng = np.random.default_rng(0)
    schema = create_schema(size.attr_count, size.obj_count)
    indices = np.arange(max(size.attr_count, size.obj_count))
    covering_pairs = schema.encoding.encode(indices % size.attr_count, indices % size.obj_count)
    other_pairs = rng.permutation(np.setdiff1d(np.arange(size.attr_count * size.obj_count), covering_pairs))
    pairs = np.concatenate([covering_pairs, other_pairs])[: size.seen_count + size.unseen_count]
    rows = [("image", "attr", "obj", "set")]
    for split, count in zip(SPLITS, size.split_sizes, strict=True):
        attrs, objs = schema.encoding.decode(
            np.resize(pairs[: size.seen_count] if split == "train" else pairs[::-1], count)
        )
        rows += [(f"{split}{index}.jpg", f"a{attrs[index]}", f"o{objs[index]}", split) for index in range(count)]
    write_csv(directory / name / "labels.csv", rows)
    index = ImageIndex(keys, [None] * len(keys), ["deleted"] * len(keys), {})
    update_manifest(directory / "cache", load_dataset(directory / name, directory), index)


def prepare_features(directory: Path, dataset_name: str, head: str) -> None:
    """Write whichever of a data set's labels and `head`'s features are missing from `directory`.

    MIT-States and C-GQA reuse the rows of UT-Zappos. The large data set has only the pooled vector.
    """
    is_large = dataset_name == LARGE_DATASET
    key_counts = DATASET_SIZES[dataset_name if is_large else "UT-Zappos"].split_sizes
    distinct_keys = np.char.mod("%032x", np.arange(sum(key_counts))).astype("S32")
    if not (directory / dataset_name).exists():
        # A key is reused only within a split: copies of training images are excluded from evaluation.
        split_keys = np.split(distinct_keys, np.cumsum(key_counts)[:-1])
        keys = np.concatenate(list(map(np.resize, split_keys, DATASET_SIZES[dataset_name].split_sizes)))
        _write_dataset(directory, dataset_name, keys)
    uses_clip = head != "scd"
    store = next((store for store in list_stores(directory / "cache") if store.spec.has_text_tower == uses_clip), None)
    store = store or Store.create_for_backbone(
        directory / "cache", create_random_clip("ViT-L-14") if uses_clip else create_random_resnet()
    )
    for feature in HEAD_FEATURES[head][: 1 if is_large else None]:
        missing_keys = np.setdiff1d(distinct_keys, collect_keys(store.open_shards(feature)))
        values = torch.randn(1024, *store.spec.shapes[feature.kind]).half().numpy()
        for start in range(0, len(missing_keys), len(values)):
            shard_keys = missing_keys[start : start + len(values)]
            store.add_rows(feature, shard_keys, values[: len(shard_keys)], "synthetic", "float16")


def write_catalogue(directory: Path, row_count: int) -> None:
    """Write catalogue.csv with random labels and three photos for each product, and distinct 8 × 8 images."""
    rng = np.random.default_rng(0)
    rows = [["Photo", "Product", *CATALOGUE_COLUMNS]]
    for index in range(row_count):
        if index % 3 == 0:
            obj, material, height, closure = [rng.permutation(values).tolist() for values in CATALOGUE_COLUMNS.values()]
            height_cell = height[0] if rng.random() < 0.7 else ""
            labels = [obj[0], material[0], height_cell, ";".join(closure[: rng.integers(1, 4)])]
        rows.append([f"p{index}", str(index // 3), *labels])
        path = directory / "images" / str(index // 1000) / f"p{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(path)
    write_csv(directory / "catalogue.csv", rows)


def cache_random_features(description: Path, backbone_name: str, folders: Folders) -> None:
    """Store random features of `best` for a data set, as if the pretrained backbone had extracted them."""
    dataset, image_index = load_indexed_dataset(description, folders)
    backbone = load_backbone(backbone_name)
    update_manifest(folders.cache, dataset, image_index)
    store = Store.create_for_backbone(folders.cache, backbone)
    for feature in get_required_features([backbone], ["best"])[0]:
        for start in range(0, len(dataset), 4096):
            keys = image_index.keys[start : start + 4096]
            values = torch.randn(len(keys), *store.spec.shapes[feature.kind]).half().numpy()
            store.add_rows(feature, keys, values, "synthetic", "float16")


def create_jpeg_dataset(directory: Path, size: tuple[int, int], count: int) -> Dataset:
    """Write `count` JPEG files of `size` (width, height). Noise gives them about the bit rate of photographs."""
    rng = np.random.default_rng(0)
    contents = []
    for _ in range(4):
        pixels = np.asarray(draw_image("striped", "star", rng).resize(size))
        pixels = (pixels + rng.integers(-10, 11, (*size[::-1], 1), np.int16)).clip(0, 255).astype(np.uint8)
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "JPEG", quality=90)
        contents.append(buffer.getvalue())
    write_csv(
        directory / "labels.csv", [("image", "attr", "obj"), *((f"{i}.jpg", "red", "star") for i in range(count))]
    )
    for index in range(count):  # Decoders ignore the trailing bytes, which make the content keys distinct.
        (directory / f"{index}.jpg").write_bytes(contents[index % len(contents)] + b"%d" % index)
    return load_dataset(directory, directory)
