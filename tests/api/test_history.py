"""After any edits and commands, in one process or several, a command gives what it gives on an empty cache."""

import json
import os
import pickle
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from helpers import call_in_process, read_rows, write_rows
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

import czsl_cache
from czsl_cache import Folders, UserError
from czsl_cache.artifacts.run import Run
from czsl_cache.data.shapes import draw_image

ATTRS = ["red", "blue", "green"]
OBJS = ["circle", "star", "square"]
FEATURES = "crop/pooled"
SETTINGS = {"epochs": 1, "min_steps": 3, "batch_size": 16, "precision": "float32", "lr": 0.01}
SETTINGS |= {"kinds": ["pooled"], "views": ["crop"], "bottleneck": 8, "hidden": 8, "members": 1}
HEAD_SOURCE = """
import json
from czsl_cache.heads.best import Best

class Shifted(Best):
    data_files = ["offset.json"]

    def prepare(self, batches):
        offset = {factor} * json.loads(self.get_data_path("offset.json").read_text())
        super().prepare(b._replace(features={{n: x + offset for n, x in b.features.items()}}) for b in batches)
"""
IMAGE_DATA = ["labels.csv", "table.toml", "tree.toml"]
IMPORTED_DATA = ["bags.csv", "shoes.csv"]
HEADS = ["best", "head.py:Shifted"]
indices = st.integers(0, 10**4)


def fill_cache(data, backbone, folders):
    if data in IMPORTED_DATA:
        czsl_cache.import_embeddings(data.replace(".csv", ".npz"), data, "custom", folders=folders)
    else:
        czsl_cache.extract(data, backbone, needs=FEATURES, precision="float32", folders=folders)


def check_data(data, backbone, folders, head):
    result = czsl_cache.check_data(data, folders=folders)
    return {key: result[key] for key in ("split", "columns", "leaked_images")}


def split_data(data, backbone, folders, head):
    czsl_cache.split_data(data, "split.csv", overwrite=True, folders=folders)
    return read_rows("split.csv")


def read_features(data, backbone, folders, head):
    arrays = czsl_cache.read_features(data, backbone, folders=folders)
    return {name: values.tolist() for name, values in arrays.items()}


def train_and_predict(data, backbone, folders, head):
    """Train at a path that earlier runs had, and predict as a pool's worker does."""
    shutil.rmtree("run", ignore_errors=True)
    czsl_cache.train(head, data, backbone, settings=SETTINGS, out="run", folders=folders)
    run = Run.read(Path("run"))
    predictor = pickle.loads(pickle.dumps(czsl_cache.load_run("run", folders=folders)))
    query = data.replace(".csv", ".npz") if data in IMPORTED_DATA else "query.png"
    predictions = predictor.predict(query, top=100, tag_novel=True)[0]["predictions"]
    results = czsl_cache.search("run", run.record.data["objs"][0], data, top=1000, folders=folders)
    return {
        "images": run.labels.dataset.images.tolist(),
        "split": run.labels.dataset.split.tolist(),
        "head": run.record.definition["head"],
        "loss": run.record.epochs[0]["loss"],
        "probabilities": {f"{pair['attr']} {pair['obj']}": pair["probability"] for pair in predictions},
        "search": {result["image"]: result["score"] for result in results},
    }


COMMANDS = [check_data, split_data, read_features, train_and_predict, train_and_predict]


def run_command(root, command, data, backbone, head, fills_cache):
    """Return the result of `command` in `root`, or `refused`. Unless `fills_cache`, it is filled only on demand."""
    os.environ["XDG_STATE_HOME"] = str(root / "state")
    folders = Folders(root / "data", root / "cache", root / "runs")
    store_name = "custom" if data in IMPORTED_DATA else backbone
    with chdir(root / "project"):
        for fills in (True,) if fills_cache else (False, True):
            try:
                if fills:
                    fill_cache(data, backbone, folders)
                return command(data, store_name, folders, head)
            except UserError:
                pass
    return "refused"


def assert_close(actual, expected):
    """Features differ in their last bit with the images that share a batch."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_close(actual[key], expected[key])
    elif isinstance(expected, list) and isinstance(expected[0], list):
        np.testing.assert_allclose(actual, expected, atol=5e-3)
    else:
        assert actual == (pytest.approx(expected, abs=5e-3) if isinstance(expected, float) else expected)


class ProjectMachine(RuleBasedStateMachine):
    """A user's project, whose cache and process live through all its edits."""

    def __init__(self, parent, backbone, outcomes):
        super().__init__()
        self.parent = parent
        self.backbone = backbone
        self.outcomes = outcomes
        self.root = Path(tempfile.mkdtemp(dir=parent))
        self.project = self.root / "project"
        self.photos = self.project / "photos"
        self.rng = np.random.default_rng(0)
        self.rows = []
        self.image_count = 0
        self.stale_data = set()
        """The data sets that the user imports again before the next command, even if it would succeed."""
        for index in range(54):
            self.draw_row(ATTRS[index % 3], OBJS[index // 3 % 3])
        draw_image("red", "star", self.rng).save(self.project / "query.png")
        self.write_table()
        self.edit_description("random", has_groups=False, has_sets=False, is_swapped=False)
        (self.project / "tree.toml").write_text("images = 'photos'\npattern = '{obj}/{attr}'")
        self.edit_head(factor=1, offset=0)
        for data in IMPORTED_DATA:
            rows = [{"image": row, "attr": ATTRS[row % 3], "obj": f"{data[0]}{row // 3 % 3}"} for row in range(54)]
            write_rows(self.project / data, rows)
            self.export_embeddings(data)
        self.stale_data -= set(IMPORTED_DATA)  # A table that was never imported must not get the other's import.

    def draw_row(self, attr, obj):
        name = f"{obj}/{attr}/{self.image_count}.png"
        (self.photos / name).parent.mkdir(parents=True, exist_ok=True)
        draw_image(attr, obj, self.rng).resize((48, 48)).save(self.photos / name)
        product = f"p{self.image_count % 36}"
        split = "test" if self.image_count % 5 == 0 else "train"
        self.rows.append({"image": f"photos/{name}", "attr": attr, "obj": obj, "item": product, "given": split})
        self.image_count += 1

    def write_table(self):
        write_rows(self.project / "labels.csv", self.rows)

    def select_row(self, index):
        return self.rows[index % len(self.rows)]

    def run_in_project(self, command, data, head, is_new_process=False):
        arguments = self.root, command, data, self.backbone, head, data in self.stale_data
        self.stale_data.discard(data)
        return call_in_process(run_command, *arguments) if is_new_process else run_command(*arguments)

    def run_on_empty_cache(self, command, data, head):
        root = Path(tempfile.mkdtemp(dir=self.parent))
        shutil.copytree(self.project, root / "project")
        result = call_in_process(run_command, root, command, data, self.backbone, head, True)
        shutil.rmtree(root)
        self.outcomes.append(result != "refused")
        return result

    @rule(index=indices, attr=st.sampled_from(ATTRS), obj=st.sampled_from(OBJS), adds_rows=st.booleans())
    def edit_labels(self, index, attr, obj, adds_rows):
        self.select_row(index).update(attr=attr, obj=obj)
        for _ in range(8 * adds_rows):
            self.draw_row(attr, obj)
        self.write_table()

    @rule(index=indices, source_index=st.none() | indices)
    def replace_image(self, index, source_index):
        """The new image is another drawing, or a copy of another row's."""
        path = self.project / self.select_row(index)["image"]
        if source_index is None:
            draw_image("red", "star", self.rng).resize((48, 48)).save(path)
        else:
            path.write_bytes((self.project / self.select_row(source_index)["image"]).read_bytes())

    @precondition(lambda self: len(self.rows) > 40)
    @rule(index=indices, is_deleted=st.booleans())
    def rename_or_delete_directory(self, index, is_deleted):
        directory = str(Path(self.select_row(index)["image"]).parent)
        new_directory = f"{directory}{self.rng.integers(1000)}"
        if is_deleted:
            shutil.rmtree(self.project / directory)
            self.rows = [row for row in self.rows if not row["image"].startswith(f"{directory}/")]
        else:
            (self.project / directory).rename(self.project / new_directory)
            self.rows = [
                row | {"image": row["image"].replace(f"{directory}/", f"{new_directory}/")} for row in self.rows
            ]
        self.write_table()

    @rule(
        policy=st.sampled_from(["random", "compositional"]),
        has_groups=st.booleans(),
        has_sets=st.booleans(),
        is_swapped=st.booleans(),
    )
    def edit_description(self, policy, has_groups, has_sets, is_swapped):
        obj_column, attr_column = ("attr", "obj") if is_swapped else ("obj", "attr")
        values = {"table": "labels.csv", "images": "photos", "image_column": "image", "split": policy}
        values |= {"obj_column": obj_column, "attr_columns": [attr_column]}
        if has_groups:
            values["group_column"] = "item"
        if has_sets:
            values["set_column"] = "given"
        lines = [f"{key} = {json.dumps(value)}\n" for key, value in values.items()]
        (self.project / "table.toml").write_text("".join(lines))

    @rule(factor=st.integers(1, 2), offset=st.integers(0, 2))
    def edit_head(self, factor, offset):
        (self.project / "head.py").write_text(HEAD_SOURCE.format(factor=factor))
        (self.project / "offset.json").write_text(str(offset))

    @rule(data=st.sampled_from(IMPORTED_DATA))
    def export_embeddings(self, data):
        """No command reads the file but `cache import`, so the user runs that next."""
        path = self.project / data
        self.stale_data.add(data)
        np.savez(path.with_suffix(".npz"), image=np.arange(54), pooled=self.rng.normal(size=(54, 8)))

    @rule(
        command=st.sampled_from(COMMANDS),
        data=st.sampled_from(IMAGE_DATA),
        head=st.sampled_from(HEADS),
        is_new_process=st.booleans(),
    )
    def compare_on_images(self, command, data, head, is_new_process):
        expected = self.run_on_empty_cache(command, data, head)
        assert_close(self.run_in_project(command, data, head, is_new_process), expected)

    @rule(head=st.sampled_from(HEADS), data=st.sampled_from(IMAGE_DATA))
    def compare_training(self, head, data):
        self.compare_on_images(train_and_predict, data, head, is_new_process=False)

    @rule(command=st.sampled_from(COMMANDS), order=st.permutations(IMPORTED_DATA), is_new_process=st.booleans())
    def compare_on_imports(self, command, order, is_new_process):
        self.run_in_project(read_features, order[0], "best")
        self.compare_on_images(command, order[1], "best", is_new_process)

    @rule(data=st.sampled_from(IMAGE_DATA))
    def compare_without_image_files(self, data):
        expected = self.run_on_empty_cache(read_features, data, "best")
        self.run_in_project(read_features, data, "best")
        hidden = self.photos.rename(self.root / "hidden")
        actual = self.run_in_project(read_features, data, "best")
        hidden.rename(self.photos)
        assert_close(actual, expected)


@pytest.mark.slow
def test_every_command_gives_what_it_gives_on_an_empty_cache(tmp_path, tiny_resnet, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))  # Restores the variable, which each command sets.
    outcomes = []
    example_count = int(os.environ.get("CZSL_TEST_EXAMPLES", "8"))
    run_state_machine_as_test(
        lambda: ProjectMachine(tmp_path, tiny_resnet, outcomes),
        settings=settings(max_examples=example_count, stateful_step_count=20, phases=[Phase.generate]),
    )
    assert len(outcomes) > 2 * example_count and np.mean(outcomes) > 0.8
