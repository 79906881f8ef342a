"""Generated splits and folds: no leaks between splits."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import FAST_SETTINGS, create_pair_dataset, format_set_options, read_rows, write_rows
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from czsl_cache import Folders, UserError
from czsl_cache.cache.checking import check_data
from czsl_cache.cache.labelled import load_labelled_keys, make_grouped_folds
from czsl_cache.data.dataset import SPLITS, TEST, TRAIN, UNSPLIT, VAL
from czsl_cache.data.loading import load_dataset
from czsl_cache.data.readers.layout import METADATA_FILE, PAIR_LIST_DIRECTORY
from czsl_cache.data.splits.generation import complete_split, make_folds
from czsl_cache.data.splits.groups import group_rows
from czsl_cache.images.signatures import cluster_signatures, compute_signatures, render_signature_pixels


def create_random_dataset(seed, images=200):
    rng = np.random.default_rng(seed)
    rows = [(f"{i}.jpg", f"a{rng.integers(6)}", f"o{rng.integers(5)}") for i in range(images)]
    return create_pair_dataset("random", "", (), rows), group_rows(rng.integers(1, 3 * images, images).astype(str))


def assert_compositional(dataset, units, held_out):
    attrs, objs = dataset.encoding.decode(dataset.pair[dataset.split == TRAIN])
    assert (len(set(attrs)), len(set(objs))) == (len(dataset.attrs), len(dataset.objs))
    used = dataset.split != UNSPLIT
    assert len(set(zip(units[used], dataset.split[used], strict=True))) == len(set(units[used]))
    for split in held_out:
        assert set(np.isin(dataset.pair[dataset.split == split], dataset.vocabulary.seen)) == {True, False}


@given(st.integers(0, 10**6))
def test_splits_and_folds_keep_words_in_train_and_never_divide_units(seed):
    dataset, units = create_random_dataset(seed)
    dataset = complete_split(dataset, units, seed)
    assert_compositional(dataset, units, (VAL, TEST))
    for fold in make_folds(dataset, units, 3):
        assert_compositional(fold, units, (VAL,))
        assert np.array_equal(fold.split == UNSPLIT, dataset.split == TEST)


def test_dataset_with_train_and_test_gets_val_from_train():
    dataset, _ = create_random_dataset(0)
    dataset = dataset.with_split(np.where(np.arange(200) < 150, TRAIN, TEST))
    split = complete_split(dataset, np.arange(200)).split
    assert set(split[:150]) == {TRAIN, VAL} and set(split[150:]) == {TEST}


def test_split_command_keeps_columns_groups_and_copies(cli, dataset_copy):
    rows = [
        row | {"Product": f"p{index // 2}", "note": "=1+1"}
        for index, row in enumerate(read_rows(dataset_copy / "labels.csv"))
    ]
    (dataset_copy / rows[2]["image"]).write_bytes((dataset_copy / rows[50]["image"]).read_bytes())
    write_rows(dataset_copy / "all.csv", rows)
    cli("data", "split", dataset_copy / "all.csv", "--out", "elsewhere/split.csv", "--group", "product")
    split = read_rows("elsewhere/split.csv")
    assert len({(row["Product"], row["set"]) for row in split}) == 48
    assert split[2]["set"] == split[50]["set"] and split[0]["note"] == "'=1+1"
    assert {p["kind"] for p in cli.run_json("data", "check", "elsewhere/split.csv")["problems"]} == {
        "conflicting_labels"
    }
    assert "overwrite" in cli.get_refusal("data", "split", dataset_copy / "all.csv", "--out", dataset_copy / "all.csv")
    write_rows(dataset_copy / "other.csv", [rows[0] | {"attr": "new", "set": "val"}])
    for other in (dataset_copy / "labels.csv", dataset_copy / "other.csv", dataset_copy / rows[0]["image"]):
        before = other.read_bytes()
        assert "overwrite" in cli.get_refusal("data", "split", dataset_copy / "all.csv", "--out", other)
        assert other.read_bytes() == before
    cli("data", "split", dataset_copy / "all.csv", "--out", "elsewhere/split.csv", "--seed", 1, "--overwrite")
    assert read_rows("elsewhere/split.csv") != split
    assert "'Product'" in cli.get_refusal(
        "data", "split", dataset_copy / "all.csv", "--out", "x.csv", "--group", "produkt"
    )
    write_rows(dataset_copy / "few.csv", rows[:20])
    assert "too few pairs" in cli.get_refusal("data", "split", dataset_copy / "few.csv", "--out", "x.csv")


def test_check_lists_every_kind_of_problem(cli, dataset_copy):
    report = cli.run_json("data", "check", dataset_copy)
    assert (report["attrs"], report["objs"], report["problems"]) == (4, 3, [])
    assert report["images"] == {"train": 48, "val": 24, "test": 24}

    rows = [row for row in read_rows(dataset_copy / "labels.csv") if row["image"][7:9] not in ("00", "11")]
    rows[-1]["attr"] = "mauve"
    (dataset_copy / "images/016.png").write_bytes((dataset_copy / "images/020.png").read_bytes())
    write_rows(dataset_copy / "labels.csv", rows)
    problems = {
        problem["kind"]: problem["items"] for problem in cli.run_json("data", "check", dataset_copy)["problems"]
    }
    assert problems.keys() == {"duplicate_across_sets", "conflicting_labels", "word_not_in_train", "no_unseen_pairs"}
    assert (problems["word_not_in_train"], problems["no_unseen_pairs"]) == (["attribute mauve"], ["val"])

    (dataset_copy / "images/010.png").unlink()
    (dataset_copy / "images/011.png").write_text("<html>")
    text = cli("data", "check", dataset_copy, status=2).out
    assert "images/010.png" in text and "images/011.png: not an image" in text


def create_rows(count, seed=0, group_size=1, attr_count=8, obj_count=7, column="product"):
    """Return table rows with skewed pair frequencies, in which each group has a single pair."""
    generator = np.random.default_rng(seed)
    pairs = generator.choice(attr_count * obj_count, count, p=generator.dirichlet(np.full(attr_count * obj_count, 2)))
    return [
        {"image": f"{seed}-{index}.jpg", "attr": f"a{seed}-{pair // obj_count}", "obj": f"o{pair % obj_count}"}
        | ({column: f"p{index // group_size}"} if group_size > 1 else {})
        for index, pair in enumerate(pairs.repeat(group_size)[:count])
    ]


def import_rows(cli, rows, directory="shop", embeddings=None):
    Path(directory).mkdir(exist_ok=True)
    write_rows(Path(directory, "labels.csv"), rows)
    embeddings = np.random.default_rng(0).normal(size=(len(rows), 8)) if embeddings is None else embeddings
    np.savez("embeddings.npz", image=[row["image"] for row in rows], pooled=embeddings)
    cli("cache", "import", "embeddings.npz", "--data", directory, "--backbone", "custom")
    return load_labelled_keys(directory, Folders())


def get_image_splits(dataset):
    return dict(zip(dataset.images, dataset.split.tolist(), strict=True))


def assert_in_the_same_split(dataset, units):
    assignments = {(unit, split) for unit, split in zip(units, dataset.split, strict=True) if split != UNSPLIT}
    assert len(assignments) == len(dict(assignments))


def remove_split_column(rows):
    return [{name: value for name, value in row.items() if name != "set"} for row in rows]


def encode_image(image, image_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


@pytest.mark.parametrize("column", ["product", "Product ID", "sku_no", "ITEM", "style-code", "group"])
def test_group_column_is_detected_and_kept_in_the_same_split(cli, capsys, folders, column):
    rows = create_rows(800, group_size=4, column=column)
    dataset, keys = import_rows(cli, rows)
    assert f"the same '{column}'" in capsys.readouterr().err
    for split in (dataset, *make_grouped_folds(dataset, keys, folders.cache, 3)):
        assert_in_the_same_split(split, [row[column] for row in rows])
    assert_compositional(dataset, np.arange(800) // 4, (VAL, TEST))
    assert cli.run_json("data", "check", "shop")["group_column"] == column


def test_val_from_train_keeps_groups_and_the_given_test_split(cli):
    rows = [row | {"set": "train" if index < 700 else "test"} for index, row in enumerate(create_rows(800, 0, 4))]
    dataset, _ = import_rows(cli, rows)
    assert_in_the_same_split(dataset, np.arange(800) // 4)
    assert set(dataset.split[:700]) == {TRAIN, VAL} and set(dataset.split[700:]) == {TEST}


@pytest.mark.parametrize(
    "columns, expected",
    [
        ({"product_type": "aabb", "age group": "aabb"}, None),
        ({"sku": "abcd", "style_id": "aabb"}, "style_id"),
        ({"style": "aaaa", "Product": "aabb"}, "Product"),
        ({"product": "aabb", "split_group": "abab"}, "split_group"),
    ],
)
def test_group_column_precedence(tmp_path, columns, expected):
    rows = [row | {name: cells[index] for name, cells in columns.items()} for index, row in enumerate(create_rows(4))]
    assert load_dataset(write_rows(tmp_path / "labels.csv", rows), tmp_path).group_column == expected


def test_coarse_group_column_is_refused_and_group_option_reaches_the_folds(cli, folders):
    rows = [row | {"style": f"s{index % 4}", "shoot": index // 2} for index, row in enumerate(create_rows(800))]
    with pytest.raises(UserError, match=r"'style'.* 4 distinct values.*--group none"):
        import_rows(cli, rows)
    assert "--group none" in cli.get_refusal("data", "split", "shop/labels.csv", "--out", "shop/default.csv")
    for group in ("none", "shoot"):
        cli("data", "split", "shop/labels.csv", "--out", f"shop/{group}.csv", "--group", group)
        dataset, keys = load_labelled_keys(f"shop/{group}.csv", folders)
        folds = make_grouped_folds(dataset, keys, folders.cache, 3)
        assert (dataset.groups is None) == (group == "none")
    for split in (dataset, *folds):
        assert_in_the_same_split(split, np.arange(800) // 2)


def test_near_duplicates_share_a_split_with_and_without_image_files(cli, dataset_copy, tiny_backbone, folders):
    rows = remove_split_column(read_rows(dataset_copy / "labels.csv"))
    for row in rows[:96]:
        image = Image.open(dataset_copy / row["image"]).resize((256, 224))
        image.save(dataset_copy / row["image"])
        rows.append(row | {"image": f"{row['image']}.jpg"})
        image.resize((128, 112)).save(dataset_copy / rows[-1]["image"], quality=60)
    write_rows(dataset_copy / "labels.csv", rows)
    cli("extract", "--data", dataset_copy, "--backbone", tiny_backbone, "--for", "zeroshot")
    shutil.copytree(folders.cache, "cache-copy")
    dataset, keys = load_labelled_keys(str(dataset_copy), folders)
    for split in (dataset, *make_grouped_folds(dataset, keys, folders.cache, 2)):
        assert_compositional(split, np.arange(192) % 96, (VAL,))
    shutil.rmtree(dataset_copy / "images")
    assert get_image_splits(
        load_labelled_keys(str(dataset_copy), Folders(cache=Path("cache-copy")))[0]
    ) == get_image_splits(dataset)


def test_signatures_distinguish_colours_and_small_or_pale_objects():
    signatures = []
    for radius in (6, 40):
        for colour in ("red", "darkred", "blue", "black", "#302010", "#f0f0f0", "#f8f0d0"):
            image = Image.new("RGB", (128, 128), "white")
            ImageDraw.Draw(image).circle((64, 64), radius, colour)
            if (radius, colour) != (6, "#302010"):
                signatures.append(compute_signatures([render_signature_pixels(image)])[0])
    assert len(set(cluster_signatures(np.stack(signatures)))) == len(signatures)


def test_check_lists_near_duplicates_and_the_encoding(cli, dataset_copy):
    Image.open(dataset_copy / "images/010.png").resize((128, 112)).save(dataset_copy / "images/017.png")
    (dataset_copy / "labels.csv").write_text((dataset_copy / "labels.csv").read_text(), "utf-16")
    report = cli.run_json("data", "check", dataset_copy)
    assert [(problem["kind"], problem["items"]) for problem in report["problems"]] == [
        ("near_duplicate_across_sets", ["images/010.png (red star, train) = images/017.png (red star, test)"])
    ]
    assert report["encoding"].lower().startswith("utf-16")
    assert f"Encoding: {report['encoding']}. Group column: none." in cli("data", "check", dataset_copy).out


def test_identical_embeddings_stay_in_the_same_split(cli, folders):
    rows = create_rows(400)
    rows += [row | {"image": f"copy-{row['image']}"} for row in rows]
    dataset, keys = import_rows(cli, rows, embeddings=np.tile(np.random.default_rng(0).normal(size=(400, 8)), (2, 1)))
    for split in (dataset, *make_grouped_folds(dataset, keys, folders.cache, 3)):
        assert_in_the_same_split(split, np.arange(800) % 400)


@pytest.mark.parametrize("has_files", [True, False])
def test_copies_in_given_splits_are_omitted_from_the_metrics(cli, dataset_copy, has_files):
    rows = read_rows(dataset_copy / "labels.csv")
    indices = {Path(row["image"]).stem: index for index, row in enumerate(rows)}
    embeddings = np.random.default_rng(0).normal(size=(96, 8))
    copies = {"016": "010", "017": "011", "027": "026"}
    for copy, original in copies.items():
        if has_files:
            shutil.copy(dataset_copy / f"images/{original}.png", dataset_copy / f"images/{copy}.png")
        else:
            embeddings[indices[copy]] = embeddings[indices[original]]
    if not has_files:
        shutil.rmtree(dataset_copy / "images")
    dataset, _ = import_rows(cli, rows, str(dataset_copy), embeddings)
    assert indices.keys() - {Path(name).stem for name in dataset.images} == copies.keys()
    message = cli("train", "--backbone", "custom", *format_set_options(FAST_SETTINGS["best"])).err
    assert "Leaving 3 images out of the metrics: 1 in val" in message and "2 in test" in message


@pytest.mark.parametrize("name", ["ut-zap50k", "vaw-czsl"])
def test_the_fields_layout_keeps_its_split_and_zappos_is_grouped_whatever_its_name(folders, dataset_copy, name):
    import torch

    rows = [row | {"attr": row["attr"].replace(" ", ".")} for row in read_rows(dataset_copy / "labels.csv")]
    shutil.copy(dataset_copy / "images/010.png", dataset_copy / "images/017.png")
    for row in rows:
        row["obj"] = {"circle": "Boots.Ankle", "star": "Shoes.Flats", "square": "Sandals"}[row["obj"]]
        stem = Path(row["image"]).stem
        row["image"] = (
            (dataset_copy / row["image"]).rename(dataset_copy / f"images/{stem[:2]}{int(stem[2]) // 2}.{stem}.png").name
        )
    (dataset_copy / PAIR_LIST_DIRECTORY).mkdir()
    for split in SPLITS:
        pairs = {f"{row['attr']} {row['obj']}\n" for row in rows if row["set"] == split}
        (dataset_copy / PAIR_LIST_DIRECTORY / f"{split}_pairs.txt").write_text("".join(pairs))
    torch.save(rows, dataset_copy / METADATA_FILE)
    dataset, keys = load_labelled_keys(str(dataset_copy.rename(dataset_copy.with_name(name))), folders)
    assert (np.bincount(dataset.split).tolist(), dataset.split_origin) == ([48, 24, 24], "published")
    for fold in make_grouped_folds(dataset, keys, folders.cache, 3):
        assert_in_the_same_split(fold, [image.partition(".")[0] for image in dataset.images])


@given(st.integers(0, 10**6))
def test_split_and_folds_do_not_depend_on_row_order(seed):
    dataset, units = create_random_dataset(seed)
    order = np.random.default_rng(seed).permutation(len(dataset))
    first = complete_split(dataset, units, seed)
    second = complete_split(dataset.select_rows(order), units[order], seed)
    assert get_image_splits(first) == get_image_splits(second)
    assert list(map(get_image_splits, make_folds(first, units, 3))) == list(
        map(get_image_splits, make_folds(second, units[order], 3))
    )


def test_data_split_replaces_only_identical_content(cli):
    write_rows("labels.csv", create_rows(400, group_size=4))
    command = ["data", "split", "labels.csv", "--out", "split.csv"]
    cli(*command)
    expected = Path("split.csv").read_bytes()
    cli(*command)
    for options in (["--group", "none"], ["--seed", 1], ["--share", 0.3]):
        assert "--overwrite" in cli.get_refusal(*command, *options)
    assert Path("split.csv").read_bytes() == expected
    Path("split.csv").write_bytes(expected.replace(b"train", b"test", 1))
    assert "--overwrite" in cli.get_refusal(*command)
    cli(*command, "--overwrite")
    assert Path("split.csv").read_bytes() == expected


@pytest.mark.parametrize("value", ["#VALUE!", "#DIV/0!", "#NAME?", "#NV", "Err:502", "#####", "#ref!", "n/a"])
def test_spreadsheet_errors_and_placeholders_form_no_group(tmp_path, value):
    rows = [row | {"product": cell} for row, cell in zip(create_rows(4), [value, value, "#1", "#1"], strict=True)]
    assert load_dataset(write_rows(tmp_path / "labels.csv", rows), tmp_path).groups.tolist() == ["", "", "#1", "#1"]


def test_check_data_names_the_python_parameter(cli, folders, dataset_copy):
    (dataset_copy / "images/011.png").write_text("<html>")
    (problem,) = check_data(dataset_copy, folders)["problems"]
    assert (problem["kind"], problem["stops_training"]) == ("unreadable", True)
    assert "skip_unreadable=True" in problem["message"]
    assert "--skip-unreadable" in cli("data", "check", dataset_copy, status=2).out
