import csv
import gc
import json
import multiprocessing
import os
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import timm
import torch
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode

from czsl_cache.artifacts.recipe import Recipe
from czsl_cache.backbones.clip import Clip
from czsl_cache.backbones.timm_models import Timm
from czsl_cache.cli import czsl, run_command
from czsl_cache.data.columns import Column
from czsl_cache.data.dataset import UNSPLIT, Dataset
from czsl_cache.data.shapes import draw_image
from czsl_cache.heads.registry import find_head, get_builtin_heads
from czsl_cache.runtime.device import select_device
from czsl_cache.training.models import create_model
from czsl_cache.training.sampler import BatchSampler
from czsl_cache.training.selection import open_cached_dataset, resolve_cached_settings

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
ATTRS = ["red", "Navy Blue", "green", "striped"]
OBJS = ["circle", "star", "square"]
TINY_CONFIG = {
    "embed_dim": 32,
    "quick_gelu": True,
    "vision_cfg": {"image_size": 32, "layers": 2, "width": 64, "patch_size": 8, "head_width": 32},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 32, "heads": 2, "layers": 2},
}
TIMM_NAMES = [
    "vit_tiny_patch16_224", "vit_base_patch16_siglip_224", "vit_small_patch14_reg4_dinov2",
    "deit_tiny_distilled_patch16_224", "eva02_tiny_patch14_224", "vit_small_patch16_dinov3", "beit_base_patch16_224",
]  # fmt: skip
OPEN_CLIP_CHANGES = {
    "standard": {},
    "quick-gelu": {},
    "layer-scale": {"ls_init_value": 0.5},
    "average": {"pool_type": "avg"},
}
HEADS = sorted(get_builtin_heads())
FEW_STEPS = {"epochs": 2, "min_steps": 4, "batch_size": 16}


class _FastSettings(dict):
    """Settings under which a head trains quickly. A new head needs no entry."""

    def __missing__(self, head):
        return FEW_STEPS if "epochs" in find_head(head).Settings.model_fields else {}


FAST_SETTINGS = _FastSettings(
    scd=FEW_STEPS | {"width": 32},
    best=FEW_STEPS | {"bottleneck": 16, "hidden": 32},
    ulao=FEW_STEPS | {"text_interval": 3},
)
TRAINED = [name for name in HEADS if FAST_SETTINGS[name]]
VARIANTS = [(name, {}) for name in TRAINED] + [("scd", {"semi_negatives": 1}), ("scd", {"positions": 24})]
VARIANTS += [("ulao", {"hints": hints, "shortlist": 2}) for hints in ("exact", "shortlist")]
VARIANTS += [("ulao", {"bottleneck": 4}), ("ulao", {"tokens": "grid"}), ("csp", {"text_interval": 2})]
FINISHES = {"red": "warm;<b>plain", "Navy Blue": "cold;<b>plain", "green": "cold", "striped": "warm;lined"}


def get_deterministic_settings(head):
    """Return fast settings under which no step depends on the device's precision or random numbers."""
    if not FAST_SETTINGS[head]:
        return {"precision": "float32"}
    dropouts = {name: 0 for name in find_head(head).Settings.model_fields if "dropout" in name}
    all_negatives = {"negatives": 40} if head == "scd" else {}
    return FAST_SETTINGS[head] | dropouts | all_negatives | {"precision": "float32", "min_steps": 8}


def format_set_options(settings):
    return [argument for key, value in settings.items() for argument in ("--set", f"{key}={json.dumps(value)}")]


def create_dataset_files(directory):
    """96 images: 4 attributes × 3 objects, with two unseen pairs in val and two in test."""
    (directory / "images").mkdir(parents=True)
    held_out = {(0, 0): "val", (1, 1): "val", (2, 2): "test", (3, 0): "test"}
    rng = np.random.default_rng(0)
    rows = []
    for a, attr in enumerate(ATTRS):
        for o, obj in enumerate(OBJS):
            for index, name in enumerate(
                [held_out[a, o]] * 8 if (a, o) in held_out else ["train"] * 6 + ["val", "test"]
            ):
                rows.append({"image": f"images/{a}{o}{index}.png", "attr": attr, "obj": obj, "set": name})
                draw_image(attr.split()[-1].lower(), obj, rng).resize((64, 56)).save(directory / rows[-1]["image"])
    write_rows(directory / "labels.csv", rows)
    return directory


def create_pair_dataset(name, source, roots, rows):
    """Return an unsplit data set of (image, attr, obj) `rows`."""
    images, attrs, objs = zip(*rows, strict=True)
    columns = Column.from_labels("obj", objs), Column.from_labels("attr", attrs)
    return Dataset(name, source, roots, np.array(images, object), columns, np.full(len(rows), UNSPLIT, np.int8))


def write_catalogue(directory, source, attr_columns=("Colour", "Finish", "Tone")):
    """Describe the drawn set as a table with blank cells, a multi-label column and a further single-label one."""
    rows = [
        {
            "Photo": Path(row["image"]).name,
            "Shape": row["obj"] if index % 11 else "",
            "Colour": row["attr"] if index % 5 else "",
            "Finish": FINISHES[row["attr"]] if index % 7 else "",
            "Tone": "light" if row["attr"] in ("red", "striped") else "dark",
            "Both": "first;second",
            "set": row["set"],
        }
        for index, row in enumerate(read_rows(source / "labels.csv"))
    ]
    write_rows(directory / "table.csv", rows)
    (directory / "dataset.toml").write_text(
        f"table = 'table.csv'\nimages = '{source / 'images'}'\nimage_column = 'Photo'\nobj_column = 'Shape'\n"
        f"attr_columns = {list(attr_columns)}\nset_column = 'set'\n[separators]\n"
        + "".join(f"{name} = [';']\n" for name in attr_columns)
    )
    return directory / "dataset.toml"


def create_transformer(name):
    """Return a small random backbone of one of `TIMM_NAMES` or `OPEN_CLIP_CHANGES`."""
    import open_clip

    torch.manual_seed(0)
    if name in TIMM_NAMES:
        return Timm(name, timm.create_model(name, num_classes=0, depth=3, embed_dim=48, num_heads=2))
    config = TINY_CONFIG | {"quick_gelu": name == "quick-gelu"}
    config["vision_cfg"] = config["vision_cfg"] | OPEN_CLIP_CHANGES[name]
    network = open_clip.CLIP(**config)
    network.visual.preprocess_cfg = vars(open_clip.transform.PreprocessCfg(size=network.visual.image_size))
    return Clip(name, network, config)


def save_timm(directory, output_stride=32, **config):
    return save_timm_architecture(directory, "test_resnet", {"output_stride": output_stride}, **config)


def save_timm_architecture(directory, architecture, model_args, **config):
    overlay = {"input_size": (3, 64, 64)} | config
    network = timm.create_model(architecture, pretrained_cfg_overlay=overlay, **model_args)
    directory.mkdir()
    save_file(network.state_dict(), directory / "model.safetensors")
    document = {"architecture": architecture, "model_args": model_args, "pretrained_cfg": network.pretrained_cfg}
    (directory / "config.json").write_text(json.dumps(document))
    return f"timm:local-dir:{directory}"


def read_rows(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def write_rows(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


class Output(NamedTuple):
    status: int
    out: str
    err: str


class Cli:
    """Runs `czsl` in this process."""

    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, *arguments, status=0):
        self.capsys.readouterr()
        output = Output(run_command(czsl, list(map(str, arguments))), *self.capsys.readouterr())
        assert output.status == status, output.err
        return output

    def run_json(self, *arguments, status=0):
        return json.loads(self(*arguments, "--json", status=status).out)

    def get_refusal(self, *arguments):
        return self(*arguments, status=2).err


def _run_child(arguments, environment, prelude):
    _prepare_child()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.update(environment)
    exec(prelude, {})
    sys.exit(run_command(czsl, arguments))


def _get_process_context():
    """Its processes are forked from a server that has done the slow imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            "helpers",
            "open_clip",
            "scipy.optimize",
            "czsl_cache.api.training",
            "czsl_cache.api.features",
            "czsl_cache.api.runs",
            "czsl_cache.experiments.sweep",
        ]
    )
    return context


def _prepare_child():
    gc.freeze()  # A collection would copy every page that is shared with the fork server.
    torch.set_num_threads(1)


def call_in_process(function, *arguments):
    """Return the result of a call in a new process."""
    with ProcessPoolExecutor(1, _get_process_context(), _prepare_child) as executor:
        return executor.submit(function, *arguments).result()


def start_process(*arguments, environment=None, prelude=""):
    """Run `czsl` in a real process."""
    context = _get_process_context()
    inherited = {name: value for name, value in os.environ.items() if name.startswith(("CZSL_", "XDG_"))}
    inherited |= {"RANK": "0", "WORLD_SIZE": "1"}  # The fork server keeps those of the test that started it.
    process = context.Process(
        target=_run_child, args=(list(map(str, arguments)), inherited | (environment or {}), prelude)
    )
    process.start()
    return process


def join_process(process):
    process.join(300)
    process.kill()
    return process.exitcode


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the condition was not met within 120 s"
        time.sleep(0.01)


def create_test_model(name, data, backbone, folders, device="cpu", **settings):
    """Return an untrained model of a head, and its data set."""
    recipe = Recipe(head=name, data=str(data), backbone=backbone, settings=FAST_SETTINGS[name] | settings)
    cached = open_cached_dataset(recipe, folders, select_device(device))
    head_class = find_head(name)
    settings = resolve_cached_settings(cached, head_class, recipe.settings)
    return create_model(head_class, settings, cached, cached.dataset, 0), cached.dataset


def create_model_and_batch(*arguments, **settings):
    """Return a model whose zero-initialised parameters are perturbed, and one training batch."""
    model, dataset = create_test_model(*arguments, **settings)
    sampler = BatchSampler(model, dataset)
    with torch.no_grad():
        model.head.prepare(sampler.iterate_in_order())
        for parameter in model.head.train().parameters():
            parameter += 0.02 * torch.randn(parameter.shape).to(parameter.device)
    return model, next(sampler.iterate_epoch(np.random.default_rng(0)))


def create_head_and_batch(*arguments, **settings):
    model, batch = create_model_and_batch(*arguments, **settings)
    return model.head, batch


class RejectSynchronization(TorchDispatchMode):
    """Fails on the operations that make a host wait for a GPU, or whose shapes depend on values."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.__name__.split(".")[0]
        assert name not in ("_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal", "bincount")
        if name in ("index", "index_put_"):
            assert all(index is None or index.dtype != torch.bool for index in args[1])
        return operation(*args, **kwargs or {})


def assert_same_loss_and_gradients(head, actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    names, parameters = zip(*head.named_parameters(), strict=True)
    gradients = (torch.autograd.grad(loss, parameters, materialize_grads=True) for loss in (actual, expected))
    for name, gradient, expected_gradient in zip(names, *gradients, strict=True):
        assert (gradient - expected_gradient).norm() <= 2e-3 * expected_gradient.norm() + 1e-6, name
