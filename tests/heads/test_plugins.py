"""Heads in users' files and classes: imported files, trust, and exporting a class's source."""

import hashlib
import importlib
import json
import linecache
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest
import torch
from helpers import ROOT, format_set_options

import czsl_cache
from czsl_cache import UserError
from czsl_cache.heads import Head
from czsl_cache.heads.csp import Csp
from czsl_cache.heads.plugins.loading import HeadCode, parse_head_file
from czsl_cache.heads.registry import find_head, resolve_head_name
from czsl_cache.settings import TrainSettings
from czsl_cache.storage.documents import compute_short_digest

HEAD_SOURCE = """
import torch.nn.functional as F
from torch import nn
from czsl_cache.heads import Head
from sizes import get_width

class MyHead(Head):
    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.sizes = [len(self.vocabulary.attrs), len(self.vocabulary.objs)]
        width = get_width()
        self.net = nn.Sequential(nn.Linear(context.shapes["pooled"][0], width), nn.Linear(width, sum(self.sizes)))

    def loss(self, batch):
        attr, obj = self.net(batch.features["pooled"].float()).split(self.sizes, 1)
        return F.cross_entropy(attr, batch.attr) + F.cross_entropy(obj, batch.obj)

    def scorer(self, pairs):
        attrs, objs = self.words_of(pairs)

        def score(features):
            attr, obj = self.net(features["pooled"].float()).split(self.sizes, 1)
            return attr[:, attrs] + obj[:, objs]

        return score
"""
IMPORT_HEAD = "from czsl_cache.heads import Head\n"
VALUE_HEAD = "class MyHead(Head):\n    @staticmethod\n    def get_value():\n        return {}\n"
SETTINGS = {"epochs": 1, "min_steps": 2}


@pytest.fixture(autouse=True)
def isolate_state(folders, tmp_path, monkeypatch):
    """Use an empty state directory, and unload the modules that a test imports from its directory."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    yield
    for name, module in list(sys.modules.items()):
        if name.startswith("czsl_head_") or str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def write_files(directory, files):
    for name, source in files.items():
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        Path(directory, name).write_text(source)


def execute_cells(monkeypatch, *cells):
    """Execute cells as IPython does: in a `__main__` without a file, with sources in `linecache` and `_ih`."""
    monkeypatch.setitem(sys.modules, "__main__", module := ModuleType("__main__"))
    module._ih = [""]
    for index, cell in enumerate(cells):
        filename = f"<ipython-input-{index}-0123>"
        monkeypatch.setitem(linecache.cache, filename, (len(cell), None, cell.splitlines(keepends=True), filename))
        module._ih.append(cell)
        if "# fails" not in cell:
            exec(compile(cell, filename, "exec"), vars(module))
    return module


def identify_head(name):
    return HeadCode.read(*parse_head_file(name)).identity


def copy_head_files(name, path):
    HeadCode.read(*parse_head_file(name)).write_files(path)


def export_and_load(head):
    return find_head(resolve_head_name(head), trusted=False)


def test_a_head_without_imported_files_is_identified_and_trusted_by_its_content(tmp_path):
    write_files(".", {"a.py": (source := IMPORT_HEAD + VALUE_HEAD.format(1)), "unused.py": ""})
    assert identify_head("a.py:MyHead") == compute_short_digest([source, "MyHead"])
    write_files(tmp_path / "state/czsl/trusted", {hashlib.sha256(source.encode()).hexdigest(): ""})
    assert find_head("a.py:MyHead", trusted=False).get_value() == 1


@pytest.mark.parametrize(
    "statement, expression",
    [
        ("import head", "head.VALUE"),
        ("from head import *", "VALUE"),
        ("from .head import VALUE", "VALUE"),
        ("import package.inner", "package.inner.VALUE"),
        ("import package.inner as inner", "inner.VALUE"),
        ("from package import inner", "inner.VALUE"),
        ("from namespace.module import VALUE", "VALUE"),
        ("def load():\n    import head\n    return head.VALUE", "load()"),
    ],
)
def test_imported_files_are_copied_transitively(statement, expression):
    files = {
        "my_head.py": f"{IMPORT_HEAD}{statement}\n{VALUE_HEAD.format(expression)}",
        "head.py": "from constants import VALUE",
        "package/__init__.py": "",
        "package/inner.py": "from .leaf import VALUE",
        "package/leaf.py": "from constants import VALUE",
        "namespace/module.py": "from constants import VALUE",
        "constants.py": "VALUE = 7",
        "unused.py": "",
    }
    write_files("source", files)
    identity = identify_head("source/my_head.py:MyHead")
    copy_head_files("source/my_head.py:MyHead", Path("run/head.py"))
    write_files("source", {"constants.py": "VALUE = 8"})
    assert identify_head("source/my_head.py:MyHead") != identity
    shutil.rmtree("source")
    assert identify_head("run/head.py:MyHead") == identity and not list(Path("run").rglob("unused.py"))
    assert find_head("run/head.py:MyHead").get_value() == 7
    assert "constants" not in sys.modules


def test_a_changed_imported_file_is_not_executed_until_it_is_trusted():
    write_files(".", {"a.py": f"{IMPORT_HEAD}import helper\n{VALUE_HEAD.format(1)}", "helper.py": ""})
    find_head("a.py:MyHead")
    copy_head_files("a.py:MyHead", Path("run/head.py"))
    find_head("run/head.py:MyHead", trusted=False)
    write_files("run/head_imports", {"helper.py": "open('executed', 'w').close()"})
    with pytest.raises(UserError, match=r"trust_code=True(.|\n)*helper\.py"):
        find_head("run/head.py:MyHead", trusted=False)
    assert not Path("executed").exists()


def test_a_file_that_raised_is_executed_again():
    write_files(".", {"a.py": f"{IMPORT_HEAD}open('required').close()\n{VALUE_HEAD.format(1)}"})
    with pytest.raises(FileNotFoundError):
        find_head("a.py:MyHead")
    Path("required").touch()
    assert find_head("a.py:MyHead").get_value() == 1


def test_runs_with_different_files_of_the_same_name_load_in_a_process(cached_cli, dataset_directory, tiny_backbone):
    for width in (3, 5):
        write_files("source", {"my_head.py": HEAD_SOURCE, "sizes.py": f"def get_width():\n    return {width}"})
        czsl_cache.train(
            "source/my_head.py:MyHead", dataset_directory, tiny_backbone, settings=SETTINGS, out=f"r{width}"
        )
    shutil.rmtree("source")
    for predictor in [czsl_cache.load_run("r3"), czsl_cache.load_run("r5")]:
        assert len(predictor.predict([dataset_directory / "images/000.png"])) == 1


@pytest.mark.slow
def test_a_sweep_is_overwritten_after_its_head_is_edited(cached_cli, dataset_directory, tiny_backbone):
    sweep = ["sweep", "--head", "my_head.py:MyHead", "--data", dataset_directory, "--backbone", tiny_backbone]
    sweep += ["--trials", 1, "--out", "sweep", "--overwrite", *format_set_options(SETTINGS)]
    winners = []
    for width in (4, 6):
        write_files(".", {"my_head.py": HEAD_SOURCE, "sizes.py": f"def get_width():\n    return {width}\n"})
        winners.append(cached_cli.run_json(*sweep)["winner"])
    assert winners[0]["run"] != winners[1]["run"]
    for winner in winners:
        assert czsl_cache.evaluate(winner["run"])["auc"] == pytest.approx(winner["test"]["closed"]["auc"])


@pytest.mark.slow
def test_a_class_in_a_script_trains_once_and_its_run_loads_in_another_process(
    cached_cli, dataset_directory, tiny_backbone, tmp_path, monkeypatch
):
    arguments = f"{str(dataset_directory)!r}, {tiny_backbone!r}, settings={SETTINGS}, out='run'"
    script = f"""{HEAD_SOURCE}
import czsl_cache
from czsl_cache.heads.registry import resolve_head_name
with open("executions", "a") as file:
    file.write("x")
result = czsl_cache.train(resolve_head_name(MyHead), {arguments})
"""
    write_files("source", {"script.py": script, "sizes.py": "def get_width():\n    return 3"})
    monkeypatch.syspath_prepend(tmp_path / "source")
    result = runpy.run_path("source/script.py", run_name="__main__")["result"]
    shutil.rmtree("source")
    shutil.rmtree("state")
    command = [sys.executable, "-m", "czsl_cache", "eval", "run", "--trust-code", "--json"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert json.loads(output)["auc"] == result["test"]["closed"]["auc"]
    assert Path("executions").read_text() == "x"


def test_names_and_builtin_classes_resolve_and_other_objects_are_refused():
    assert [resolve_head_name(head) for head in ("best", "a.py:B", Csp)] == ["best", "a.py:B", "csp"]
    with pytest.raises(UserError, match="subclass of Head, not the class Linear"):
        resolve_head_name(torch.nn.Linear)


def test_a_class_in_a_package_exports_with_its_relative_imports(tmp_path, monkeypatch):
    model = """from __future__ import annotations
from typing import TYPE_CHECKING, Literal
from czsl_cache.heads.csp import Csp as Head, CspSettings
from .constants import VALUE, double
if TYPE_CHECKING:
    from not_installed import Hint
try:
    import not_installed as codec
except ImportError:
    import json as codec

class Settings(CspSettings):
    mode: Literal["a", "b"] = "a"

class MyHead(Head):
    Settings = Settings

    @staticmethod
    def get_value() -> Hint:
        return codec.dumps(double(VALUE))
"""
    constants = "VALUE = 4\ndef double(x):\n    return 2 * x"
    write_files("project", {"__init__.py": "", "model.py": model, "constants.py": constants})
    monkeypatch.syspath_prepend(tmp_path)
    name = resolve_head_name(importlib.import_module("project.model").MyHead)
    shutil.rmtree("project")
    assert find_head(name).get_value() == "8" and find_head(name).Settings().mode == "a"
    assert resolve_head_name(find_head(name)) == name


def test_a_module_is_imported_if_a_variable_cannot_be_exported(tmp_path, monkeypatch):
    source = f"{IMPORT_HEAD}import torch\nLAYER = torch.nn.Linear(2, 3)\n{VALUE_HEAD.format('LAYER.in_features')}"
    write_files(".", {"user_module.py": source})
    monkeypatch.syspath_prepend(tmp_path)
    assert export_and_load(importlib.import_module("user_module").MyHead).get_value() == 2


def test_a_notebook_class_exports_the_current_definitions_and_values(monkeypatch):
    notebook = execute_cells(
        monkeypatch,
        f"{IMPORT_HEAD}import argparse, numpy as np, torch\nfrom czsl_cache.settings import TrainSettings",
        "options = argparse.Namespace(scale=2)\nprior = torch.rand(3)\nprior[0] = 5\ncounts = np.arange(2)",
        "def scale(x):\n    return x",
        "try:\n    import math\nexcept ImportError:\n    math = None",
        VALUE_HEAD.format(0),
        "class MySettings(TrainSettings):\n    width: int = 4",
        "activations = {'relu': torch.relu}\nsizes = [1]",
        VALUE_HEAD.format("scale(activations['relu'](prior)).tolist(), counts.tolist(), sizes, math.pi")
        + "    Settings = MySettings\n",
        "@torch.no_grad()\ndef scale(x):\n    return x * options.scale\nsizes.append(2)",
        "1 / 0  # fails\ndef scale(x):\n    return -x",
        "def ( # fails",
    )
    head = export_and_load(notebook.MyHead)
    assert head.get_value() == notebook.MyHead.get_value() and head.Settings().width == 4
    assert resolve_head_name(notebook.MyHead) == resolve_head_name(notebook.MyHead)


def create_local_head(factor):
    import math

    class LocalSettings(TrainSettings):
        width: int = 6

    def multiply(x):
        return math.floor(factor * x)

    class LocalHead(Head):
        Settings = LocalSettings

        @staticmethod
        def get_value():
            return multiply(10)

    return LocalHead


def test_a_class_in_a_function_exports_its_closure():
    heads = [export_and_load(create_local_head(factor)) for factor in (0.25, 3)]
    assert [(head.get_value(), head.Settings().width) for head in heads] == [(2, 6), (30, 6)]


@pytest.mark.parametrize("name", ["resnet18"])
def test_a_class_body_can_use_the_variables_of_the_running_function(name):
    class LocalHead(Head):
        backbone = name

    assert export_and_load(LocalHead).backbone == name


@pytest.mark.parametrize(
    "cells, reason",
    [
        (["import torch\nlayer = torch.nn.Linear(1, 1)", VALUE_HEAD.format("layer")], "value of `layer`"),
        (["MyHead = type('MyHead', (Head,), {})"], "source of `MyHead`"),
        ([VALUE_HEAD.format(1), "MyHead.backbone = 'resnet18'"], "`MyHead` differs"),
        (
            ["if True:\n    convert = int\nelse:\n    convert = float", VALUE_HEAD.format("convert")],
            "`convert` differs",
        ),
        ([VALUE_HEAD.format(1), VALUE_HEAD.format(2).replace("(Head)", "(MyHead)")], "cannot be exported"),
    ],
)
def test_a_class_that_source_cannot_reproduce_is_refused(monkeypatch, cells, reason):
    notebook = execute_cells(monkeypatch, IMPORT_HEAD, *cells)
    with pytest.raises(UserError, match=reason):
        resolve_head_name(notebook.MyHead)
