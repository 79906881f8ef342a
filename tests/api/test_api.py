"""The public functions return the commands' documents, validate their arguments and display as tables."""

import copy
import inspect
import json
import pickle
import re
import runpy
import subprocess
import sys
from pathlib import Path

import click
import numpy as np
import pytest
from helpers import FAST_SETTINGS, ROOT, format_set_options, read_rows, write_rows

import czsl_cache
from czsl_cache import UserError
from czsl_cache.cli import czsl
from czsl_cache.heads.registry import find_head, get_builtin_heads

MARKUP = "<img src=x onerror=alert(1)>"


def parse_html_rows(result):
    return [re.findall(r"<t[hd]>(.*?)</t[hd]>", row) for row in re.findall(r"<tr>(.*?)</tr>", result._repr_html_())]


def test_evaluate_returns_the_document_of_eval(cached_cli, get_trained_run):
    trained = get_trained_run("zeroshot")
    result = czsl_cache.evaluate(trained["run"])
    assert result == cached_cli.run_json("eval", trained["run"])
    assert result["auc"] == pytest.approx(trained["test"]["closed"]["auc"])
    result = czsl_cache.evaluate(Path(trained["run"]), split="VAL", world="open", topk=np.int64(2), scores="a.npz")
    options = ["--split", "val", "--world", "open", "--topk", 2]
    assert json.loads(json.dumps(result)) == cached_cli.run_json("eval", trained["run"], *options)
    assert cached_cli.run_json("score", "a.npz", "--topk", 2)["auc"] == pytest.approx(result["auc"])
    assert parse_html_rows(result)[1][:3] == ["val", "open", f"{result['seen']:.1f}"]


def test_eval_passes_settings_to_rescoring(cached_cli, get_trained_run):
    run = get_trained_run("csp")["run"]
    result = cached_cli.run_json("eval", run, "--world", "open", "--set", "feasibility=true")
    assert result["settings"] == {"feasibility": True}
    assert result == czsl_cache.evaluate(run, world="open", settings={"feasibility": True})
    assert "lr" in cached_cli.get_refusal("eval", run, "--set", "lr=0.1")
    assert "KEY=VALUE" in cached_cli.get_refusal("eval", run, "--set", "lr")


def test_sweep_takes_a_head_class_and_the_command_resumes_it(cached_cli, dataset_directory, tiny_backbone):
    settings = FAST_SETTINGS["csp"]
    space = {"lr": [0.01, 0.1]}
    result = czsl_cache.sweep(
        find_head("csp"), dataset_directory, tiny_backbone, settings=settings, space=space, out="sweep", test=False
    )
    assert [trial["settings"] for trial in result["trials"]] == [{"lr": 0.01}, {"lr": 0.1}]
    assert (result["head"], result["winner"]["test"]) == ("csp", None)
    assert parse_html_rows(result)[1][:3] == [
        str(result["best"]["trial"]),
        "complete",
        f"{result['best']['value']:.2f}",
    ]
    Path("space.toml").write_text('head = "csp"\n[space]\nlr = [0.01, 0.1]\n')
    options = ["--data", dataset_directory, "--backbone", tiny_backbone, *format_set_options(settings)]
    assert cached_cli.run_json("sweep", "space.toml", *options, "--out", "sweep", "--no-test") == result


def test_train_takes_a_head_class(cached_cli, get_trained_run, dataset_directory, tiny_backbone):
    result = czsl_cache.train(find_head("zeroshot"), dataset_directory, tiny_backbone)
    assert (result["head"], result["test"]) == ("zeroshot", get_trained_run("zeroshot")["test"])


def test_compare_returns_the_document_of_the_command(cli, get_trained_run):
    first = get_trained_run("zeroshot")["run"]
    second = get_trained_run("csp")["run"]
    result = czsl_cache.compare(first, Path(second), split="test", over="pairs", samples=100)
    assert result == cli.run_json("compare", first, second, "--split", "test", "--over", "pairs", "--samples", 100)
    assert [row[0] for row in parse_html_rows(result)] == ["test, closed world", first, second, "second − first"]
    assert "difference" not in czsl_cache.compare(first, samples=100)


def test_report_writes_the_page_of_the_command(cli, get_trained_run):
    run = get_trained_run("zeroshot")["run"]
    assert czsl_cache.report(run) == {"report": "report.html"}
    assert cli.run_json("report", run, "--out", "page.html") == {"report": "page.html"}
    assert Path("report.html").read_bytes() == Path("page.html").read_bytes()
    Path("page.html").write_text("notes")
    with pytest.raises(UserError, match="edited"):
        czsl_cache.report([Path(run)], out="page.html")
    czsl_cache.report([Path(run)], out=Path("page.html"), split="val", overwrite=True)
    assert "The val split" in Path("page.html").read_text()


@pytest.mark.parametrize(
    "command, function, arguments",
    [
        ("data get {data}", "get_data", ["{data}"]),
        ("data split {data}/labels.csv --out split.csv", "split_data", ["{data}/labels.csv", "split.csv"]),
        ("cache list", "list_cache", []),
        ("cache verify", "verify_cache", []),
        ("runs {run}", "list_runs", ["{run}"]),
        ("predict {run} {data}/images/000.png", "predict", ["{run}", "{data}/images/000.png"]),
    ],
)
def test_a_function_returns_the_document_of_its_command(
    cli, get_trained_run, dataset_directory, command, function, arguments
):
    fields = {"data": dataset_directory, "run": get_trained_run("zeroshot")["run"]}
    expected = cli.run_json(*command.format(**fields).split())
    assert getattr(czsl_cache, function)(*(argument.format(**fields) for argument in arguments)) == expected


def test_every_command_calls_one_public_function():
    commands = []
    for command in czsl.commands.values():
        commands += command.commands.values() if isinstance(command, click.Group) else [command]
    assert len(commands) > 20
    for command in commands:
        (function,) = re.findall(r"czsl_cache\.(\w+)\(", inspect.getsource(command.callback))
        assert function in czsl_cache.__all__


def test_check_data_returns_problems_and_escapes_them_in_html(cli, dataset_copy):
    rows = read_rows(dataset_copy / "labels.csv")
    write_rows(dataset_copy / "labels.csv", [rows[0] | {"image": f"{MARKUP}.png"}, *rows[1:]])
    result = czsl_cache.check_data(dataset_copy)
    assert result == cli.run_json("data", "check", dataset_copy, status=2)
    assert [problem["kind"] for problem in result["problems"] if problem["stops_training"]] == ["missing"]
    assert parse_html_rows(result)[1:4] == [["train", "48", "8"], ["val", "24", "10"], ["test", "24", "10"]]
    assert "<img" not in result._repr_html_() and "&lt;img src=x" in result._repr_html_()


def test_a_result_behaves_as_a_dict(get_trained_run):
    result = get_trained_run("zeroshot")
    deserialized = json.loads(json.dumps(result))
    assert isinstance(result, dict) and result == deserialized and repr(result) == str(result) == repr(deserialized)
    for duplicate in (pickle.loads(pickle.dumps(result)), copy.deepcopy(result)):
        assert type(duplicate) is dict and duplicate == deserialized


def test_a_notebook_and_the_terminal_show_the_same_table(cached_cli, dataset_directory, tiny_backbone):
    result = czsl_cache.train("zeroshot", dataset_directory, tiny_backbone, out="a<b>")
    options = ["--data", dataset_directory, "--backbone", tiny_backbone, "--out", "a<b>", "--resume"]
    *lines, _ = cached_cli("train", "--head", "zeroshot", *options).out.splitlines()
    rows = [line.split() for line in lines if line and not line.startswith(("Tags on", "─"))]
    assert [" ".join(row).split() for row in parse_html_rows(result)] == rows and len(rows) == 13
    assert "a&lt;b&gt;" in result._repr_html_()
    del result["val"]
    assert result._repr_html_() is None


@pytest.mark.parametrize(
    "function, arguments, message",
    [
        ("evaluate", {"split": "train"}, "`split` must be one of val, test; got 'train'"),
        ("evaluate", {"world": None}, "`world` must be one of closed, open"),
        ("evaluate", {"topk": 0}, "`topk` must be an integer from 1 to 100; got 0"),
        ("evaluate", {"topk": 1.5}, "`topk` must be an integer"),
        ("evaluate", {}, "missing is not a run"),
        ("compare", {"over": "seeds"}, "`over` must be one of images, pairs"),
        ("compare", {"samples": 10}, "`samples` must be an integer from 100"),
        ("report", {"split": "all"}, "`split` must be one of"),
        ("extract", {"precision": "int8"}, "`precision` must be one of"),
        ("sweep", {"workers": 0}, "`workers` must be an integer of at least 1"),
        ("sweep", {"trials": 0}, "trials = 0"),
    ],
)
def test_an_invalid_argument_is_named(folders, function, arguments, message):
    with pytest.raises(UserError, match=message):
        getattr(czsl_cache, function)("missing", **arguments)


def test_report_requires_a_run(folders):
    with pytest.raises(UserError, match="at least one run"):
        czsl_cache.report([])


def test_importing_the_package_and_compare_does_not_import_torch():
    script = "import sys; from czsl_cache import compare; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


@pytest.mark.parametrize("name", [name for name in czsl_cache.__all__ if name.islower()])
def test_a_public_function_documents_its_arguments_result_and_errors(name):
    function = getattr(czsl_cache, name)
    arguments = re.fullmatch(r".+\nArgs:\n(.+)\nReturns:\n.+\nRaises:\n.+", inspect.getdoc(function), re.DOTALL)[1]
    assert re.findall(r"^ {4}(\w+):", arguments, re.MULTILINE) == list(inspect.signature(function).parameters)
    assert name in dir(czsl_cache)


@pytest.mark.parametrize("head", get_builtin_heads())
def test_settings_lists_the_defaults_and_their_meanings(cli, head):
    settings_class = find_head(head).Settings
    assert cli.run_json("settings", head) == dict(settings_class()) | ({"text_interval": 32} if head == "ulao" else {})
    lines = cli("settings", head).out.splitlines()[2:-1]
    for line, (name, field) in zip(lines, settings_class.model_fields.items(), strict=True):
        assert line.split()[0] == name and line.rstrip().endswith(field.description)


def test_settings_suggests_the_closest_head(cli):
    assert "Did you mean 'ulao'" in cli.get_refusal("settings", "ulau")


def test_the_reference_is_current():
    generate_reference = runpy.run_path(str(ROOT / "docs/generate_reference.py"))["generate_reference"]
    assert (ROOT / "docs/reference.md").read_text("utf-8") == generate_reference(), "Run `make docs`."
