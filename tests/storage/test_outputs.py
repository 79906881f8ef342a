"""No command replaces a file that it cannot reproduce."""

import shutil
from pathlib import Path

import pytest
from helpers import FAST_SETTINGS, format_set_options, read_rows, write_rows

from czsl_cache.errors import UserError
from czsl_cache.storage.outputs import OutputFile

OUTPUT_NAMES = ["runs.csv", "runs.md", "runs.tex", "report.html", "scores.npz", "predictions.csv"]


@pytest.fixture
def get_command(get_trained_run, dataset_directory):
    """Return a function from an output name and a head to the command that writes that output."""

    def get_arguments(name, head="zeroshot"):
        run_directory = get_trained_run(head)["run"]
        commands = {
            "runs": ["runs", run_directory, "--out"],
            "report": ["report", run_directory, "--out"],
            "scores": ["eval", run_directory, "--scores"],
            "predictions": ["predict", run_directory, dataset_directory / "images/000.png", "--out"],
        }
        return [*commands[Path(name).stem], name]

    return get_arguments


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_a_command_replaces_only_its_unedited_output(cached_cli, get_command, name):
    command = get_command(name)
    path = Path(name)
    cached_cli(*command)
    cached_cli(*command)
    original = path.read_bytes()
    assert "other inputs" in cached_cli.get_refusal(*get_command(name, "csp"))
    assert path.read_bytes() == original

    path.write_bytes(original + b"note")
    assert "edited" in cached_cli.get_refusal(*command)
    assert path.read_bytes() == original + b"note"
    cached_cli(*command, "--overwrite")
    assert path.read_bytes() == original


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_a_command_keeps_a_file_that_it_did_not_write(cached_cli, get_command, name):
    Path(name).write_text("image,attr,obj")
    assert "--overwrite" in cached_cli.get_refusal(*get_command(name))
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [(name, "image,attr,obj")]


def test_predict_keeps_an_added_column_and_the_predictions_of_other_images(cli, get_trained_run, dataset_directory):
    predict = ["predict", get_trained_run("zeroshot")["run"], "--out", "tags.csv", "--top", 1]
    first = dataset_directory / "images/000.png"
    second = dataset_directory / "images/001.png"
    cli(*predict, first)
    assert "other inputs" in cli.get_refusal(*predict, second)
    cli(*predict, first, second)
    write_rows("tags.csv", [row | {"checked": "yes"} for row in read_rows("tags.csv")])
    assert "edited" in cli.get_refusal(*predict, first, second)
    assert [row["checked"] for row in read_rows("tags.csv")] == ["yes", "yes"]


@pytest.mark.parametrize("has_same_names", [False, True])
def test_predict_keeps_the_rows_of_images_that_have_left_the_directory(
    cli, get_trained_run, dataset_directory, has_same_names
):
    predict = ["predict", get_trained_run("zeroshot")["run"], "inbox", "--out", "tags.csv", "--top", 1]
    paths = sorted(dataset_directory.glob("images/*"))
    Path("inbox").mkdir()
    for count in (2, 4):
        for index in range(count):
            shutil.copy(paths[index], f"inbox/{index}.png")
        cli(*predict)
        assert len(read_rows("tags.csv")) == count

    Path("inbox/0.png").rename("inbox/renamed.png")
    cli(*predict)

    shutil.rmtree("inbox")
    Path("inbox").mkdir()
    for index in range(4):
        shutil.copy(paths[4 + index], f"inbox/{index if has_same_names else 4 + index}.png")
    content = Path("tags.csv").read_bytes()
    assert "other inputs" in cli.get_refusal(*predict)
    assert Path("tags.csv").read_bytes() == content


def test_predict_replaces_its_output_after_an_unreadable_image_is_repaired(cli, get_trained_run, dataset_copy):
    paths = [dataset_copy / "images/000.png", dataset_copy / "images/001.png"]
    predict = ["predict", get_trained_run("zeroshot")["run"], *paths, "--out", "tags.csv", "--skip-unreadable"]
    content = paths[0].read_bytes()
    paths[0].write_text("<html>")
    cli(*predict)
    paths[0].write_bytes(content)
    cli(*predict)
    assert all(row["probability"] for row in read_rows("tags.csv"))


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_an_output_belongs_to_the_content_of_its_run_and_not_to_the_path(cached_cli, get_command, name):
    command, original, *arguments = get_command(name)
    cached_cli(command, original, *arguments)
    shutil.copytree(original, "run")
    cached_cli(command, "run", *arguments)
    shutil.rmtree("run")
    shutil.copytree(get_command(name, "csp")[1], "run")
    assert "other inputs" in cached_cli.get_refusal(command, "run", *arguments)


def test_a_table_of_runs_is_updated_when_a_run_is_added(cli, get_trained_run):
    for count, head in enumerate(["zeroshot", "csp"], 1):
        shutil.copytree(get_trained_run(head)["run"], f"runs/{head}")
        assert len(cli.run_json("runs", "--out", "runs.csv")) == len(read_rows("runs.csv")) == count


def test_an_edit_during_the_computation_is_kept(tmp_path):
    output = OutputFile(tmp_path / "notes.txt", "notes", [])
    output.write("first")
    with pytest.raises(UserError, match="edited"), output.replace() as temporary_path:
        output.path.write_text("edit")
        temporary_path.write_text("second")
    assert output.path.read_text() == "edit"


@pytest.fixture
def sweep_command(dataset_directory, tiny_backbone):
    inputs = ["--head", "csp", "--data", dataset_directory, "--backbone", tiny_backbone]
    return ["sweep", *inputs, *format_set_options(FAST_SETTINGS["csp"]), "--out", "out"]


@pytest.mark.parametrize("name", ["best.toml", "sweep.json"])
def test_a_sweep_keeps_a_users_file_and_starts_no_trial(cached_cli, sweep_command, name):
    Path("out").mkdir()
    Path("out", name).write_text('head = "ulao"\n')
    assert name in cached_cli.get_refusal(*sweep_command)
    assert [(path.name, path.read_text()) for path in Path("out").iterdir()] == [(name, 'head = "ulao"\n')]


def test_a_sweep_replaces_only_its_unedited_files(cached_cli, sweep_command):
    cached_cli(*sweep_command, "--trials", 1)
    assert len(cached_cli.run_json(*sweep_command, "--trials", 2)["trials"]) == 2
    paths = [Path("out/best.toml"), Path("out/sweep.json")]
    originals = [path.read_text() for path in paths]
    for other_sweep in (["--seeds", 1], ["--storage", "sqlite:///other.db"]):
        assert "other inputs" in cached_cli.get_refusal(*sweep_command, "--trials", 1, *other_sweep)
    assert [path.read_text() for path in paths] == originals

    paths[0].write_text(originals[0].replace("epochs = 2", "epochs = 20"))
    assert "edited" in cached_cli.get_refusal(*sweep_command, "--trials", 2)
    assert "epochs = 20" in paths[0].read_text()
    cached_cli(*sweep_command, "--trials", 2, "--overwrite")
    assert paths[0].read_text() == originals[0]
