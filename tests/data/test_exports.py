"""The tables that shops and hubs export are described by one `data init`, with their columns guessed."""

import datetime
import json
import os
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pytest
from helpers import ATTRS, FAST_SETTINGS, OBJS, format_set_options, read_rows, write_rows

import czsl_cache
from czsl_cache import Folders
from czsl_cache.cache.labelled import load_labelled_keys
from czsl_cache.data.readers.products import split_image_cell
from czsl_cache.images import embedded

LONG_TEXT = "x" * 140_000


@pytest.fixture
def products(cli, dataset_directory):
    """The drawn set's rows as 24 products of 4 photos, whose files are in `photos/`."""
    shutil.copytree(dataset_directory / "images", "photos")
    rows = [row | {"image": Path(row["image"]).name} for row in read_rows(dataset_directory / "labels.csv")]
    return [rows[start : start + 4] for start in range(0, len(rows), 4)]


def load_labels(data="dataset.toml"):
    """Return the data set, and each image's labels by file name."""
    dataset, _ = load_labelled_keys(data, Folders())
    labels = [[column.get_labels(row) for column in dataset.columns] for row in range(len(dataset))]
    return dataset, dict(zip((Path(name).name for name in dataset.images), labels, strict=True))


def assert_products_are_whole(products, dataset):
    splits = dict(zip((Path(name).name for name in dataset.images), dataset.split.tolist(), strict=True))
    assert all(len({splits[row["image"]] for row in rows}) == 1 for rows in products)
    assert set(splits.values()) == {0, 1, 2}


def test_a_shopify_export(cli, products):
    rows = []
    for number, photos in enumerate(products):
        product = {"Title": f"Item {number}", "Body (HTML)": LONG_TEXT if number == 1 else "<p>Soft, warm</p>"}
        product |= {
            "Vendor": f"Vendor {number % 2}",
            "Type": photos[0]["obj"],
            "Tags": "new, sale"[: 3 + 6 * (number % 2)],
        }
        product |= {"Published": ["TRUE", "FALSE"][number % 2], "Option1 Name": "Color"}
        product |= {
            "Option1 Value": photos[0]["attr"],
            "Variant Price": "9.99",
            "Status": ["active", "draft"][number % 2],
        }
        for index, photo in enumerate(photos):
            url = f"https://cdn.example.com/s/files/1/{photo['image']}?v=17{index}"
            cells = product if index == 0 else dict.fromkeys(product, "")
            rows.append({"Handle": f"item-{number}", **cells, "Image Src": url, "Image Position": index + 1})
    result = cli.run_json("data", "init", write_rows("products_export.csv", rows))
    assert (result["image_column"], result["group_column"], result["images"]) == ("Image Src", "Handle", 96)
    assert [column["name"] for column in result["columns"]] == ["Type", "Option1 Value", "Vendor", "Tags"]

    dataset, labels = load_labels()
    assert_products_are_whole(products, dataset)
    for number, photos in enumerate(products):
        expected = [
            [photos[0]["obj"]],
            [photos[0]["attr"]],
            [f"Vendor {number % 2}"],
            ["new", "sale"][: 1 + number % 2],
        ]
        assert all(labels[photo["image"]] == expected for photo in photos)


def test_blank_cells_in_a_sheet_that_labels_each_photo_stay_blank(cli, products):
    rows = [photo | {"product": number} for number, photos in enumerate(products) for photo in photos]
    rows[1] |= {"attr": "", "obj": ""}
    result = cli.run_json("data", "init", write_rows("table.csv", rows))
    assert [column["blank"] for column in result["columns"]] == [1, 1]


def test_a_woocommerce_export(cli, products):
    rows = []
    for number, photos in enumerate(products):
        category = f"Shapes > {photos[0]['obj']}".replace("star", "star\\, pointed")
        rows.append({
            "ID": number, "Type": ["simple", "variable"][number % 2], "SKU": f"s{number}" if number % 3 else "",
            "Name": f"Item {number}", "Description": LONG_TEXT[: 1 + 140_000 * (number == 2)], "In stock?": 1,
            "Categories": f"Shapes, {category}" if number % 2 else category,
            "Images": ", ".join(f"https://shop.example.com/uploads/2026/01/{photo['image']}" for photo in photos),
            "Attribute 1 name": "Color", "Attribute 1 value(s)": photos[0]["attr"], "Attribute 1 visible": 1,
        })  # fmt: skip
    result = cli.run_json("data", "init", write_rows("wc-product-export.csv", rows), "--images", "photos")
    assert (result["rows"], result["images"], result["problems"]) == (24, 96, [])
    assert [column["name"] for column in result["columns"]] == ["Categories", "Attribute 1 value(s)"]

    dataset, labels = load_labels()
    assert dataset.objs == ["Shapes > circle", "Shapes > square", "Shapes > star, pointed"]
    assert_products_are_whole(products, dataset)
    cli("data", "split", "dataset.toml", "--out", "split.csv")
    copy, copied_labels = load_labels("split.toml")
    assert copied_labels == labels and np.array_equal(copy.split, dataset.split)
    assert np.array_equal(copy.groups, dataset.groups)

    cli("data", "init", "wc-product-export.csv", "--group-column", "none", "--overwrite")
    assert_products_are_whole(products, load_labels()[0])


@pytest.mark.parametrize(
    "cell, expected",
    [
        ("a.jpg, b.PNG|c.jpg;d.jpg\ne.jpg", ["a.jpg", "b.PNG", "c.jpg", "d.jpg", "e.jpg"]),
        ("https://x/1?v=2, https://x/2", ["https://x/1?v=2", "https://x/2"]),
        ("https://x/w_300,h_200/a.jpg?v=1,https://x/b.jpg,", ["https://x/w_300,h_200/a.jpg?v=1", "https://x/b.jpg"]),
        ("boots, red; large.jpg", ["boots, red; large.jpg"]),
    ],
)
def test_a_cell_is_divided_only_between_images(cell, expected):
    assert split_image_cell(cell) == expected


def test_an_amazon_report(cli, products):
    lines = ["item-name\tseller-sku\timage-url\tproduct-type\tcolor"]
    for index, row in enumerate(row for rows in products for row in rows):
        title = ['"Best seller', '12" boots', '"Soft" boots, warm'][index % 3] + str(index)
        lines.append(f"{title}\tsku{index}\thttps://m.example.com/I/{row['image']}\t{row['obj']}\t{row['attr']}")
    Path("report.txt").write_text("\n".join(lines))
    result = cli.run_json("data", "init", "report.txt")
    assert ([column["name"] for column in result["columns"]], result["images"]) == (["product-type", "color"], 96)


def write_hub_files(products, has_bytes=True):
    """Write the drawn set as Hugging Face does: in several files for each split, with class indices."""
    rows = [row for rows in products for row in rows]
    features = {"shape": {"names": OBJS, "_type": "ClassLabel"}, "color": {"names": ATTRS, "_type": "ClassLabel"}}
    features["finish"] = {"feature": {"names": ["matt", "gloss"], "_type": "ClassLabel"}, "_type": "List"}
    parts = {"train-00000-of-00002": rows[::4] + rows[1::4], "train-00001-of-00002": rows[2::4], "test-0": rows[3::4]}
    Path("hub/data").mkdir(parents=True)
    for name, part in parts.items():
        contents = [Path("photos", row["image"]).read_bytes() if has_bytes else None for row in part]
        images = [{"bytes": content, "path": row["image"]} for content, row in zip(contents, part, strict=True)]
        table = pa.table({
            "image": pa.array(images, pa.struct([("bytes", pa.binary()), ("path", pa.string())])),
            "shape": [OBJS.index(row["obj"]) for row in part],
            "color": [-1 if row["image"] == "000.png" else ATTRS.index(row["attr"]) for row in part],
            "finish": [[0, 1][: 1 + index % 2] for index in range(len(part))],
        })  # fmt: skip
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
        pyarrow.parquet.write_table(table, f"hub/data/{name}.parquet", row_group_size=20)


@pytest.mark.parametrize("source", ["hub", "hub/data/*.parquet"])
def test_hugging_face_files_are_read_without_unpacking(
    cli, products, tiny_backbone, source, cached_folders, dataset_directory
):
    write_hub_files(products)
    shutil.rmtree("photos")
    result = cli.run_json(
        "data", "init", source, "--obj-column", "shape", "--attr-column", "color", "--attr-column", "finish"
    )
    assert (result["images"], result["set_column"]) == (96, "split")
    cli("extract", "--data", "dataset.toml", "--backbone", tiny_backbone, "--for", "zeroshot")
    assert sorted(path.suffix for path in Path("hub").rglob("*.*")) == [".parquet"] * 3

    dataset, _ = load_labels()
    assert [column.values for column in dataset.columns] == [
        sorted(OBJS),
        sorted(ATTRS, key=str.lower),
        ["gloss", "matt"],
    ]
    assert (np.sum(~dataset.attr_column.is_known), np.sum(dataset.split == 2)) == (1, 24)
    expected = czsl_cache.read_features(dataset_directory, tiny_backbone, folders=cached_folders)
    rows = [expected["image"].tolist().index(f"images/{name}") for name in dataset.ids]
    actual = czsl_cache.read_features("dataset.toml", tiny_backbone)["features"]
    np.testing.assert_allclose(actual, expected["features"][rows], rtol=2e-3, atol=1e-3)

    assert cli.run_json("data", "check", "dataset.toml")["problems"] == []
    cli("train", "--head", "zeroshot", "--out", "run")
    cli("report", "run")
    assert "data:image/jpeg" in Path("report.html").read_text()
    for data in ("dataset.toml", "run"):
        cli("data", "split", data, "--out", "copy/split.csv", "--overwrite")
        assert len(czsl_cache.read_features("copy/split.toml", tiny_backbone)["image"]) == 96


def test_hugging_face_files_with_only_paths_are_matched_to_files(cli, products):
    write_hub_files(products, has_bytes=False)
    cli("data", "init", "hub", "--images", "photos", "--obj-column", "shape", "--attr-column", "color")
    assert load_labels()[1]["011.png"][:2] == [["star"], ["red"]]


def test_embedded_images_are_read_in_any_order_and_again_after_the_file_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(embedded, "_MAX_RETAINED_BYTES", 100)
    for prefix in (b"first", b"second"):
        table = pa.table({"image": [b"%s%d" % (prefix, row) for row in range(200)]})
        pyarrow.parquet.write_table(table, tmp_path / "new.parquet", row_group_size=70)
        os.replace(tmp_path / "new.parquet", tmp_path / "a.parquet")
        for row in np.random.default_rng(0).permutation(200).tolist():
            assert embedded.EmbeddedImage(str(tmp_path / "a.parquet"), "image", row).read_bytes() == b"%s%d" % (
                prefix,
                row,
            )


def write_awkward_parquet(rows):
    count = len(rows)
    end_of_time = 253_402_300_799_999_999
    columns = {name: [row[name] for row in rows] for name in ("image", "obj", "attr")}
    columns["valid_to"] = pa.array([end_of_time] * count, pa.timestamp("us", "+14:00"))
    columns["far"] = pa.array([2**62] * count, pa.timestamp("ms"))
    columns["variants"] = [[{"size": 1, "codes": ["a"]}]] * count
    columns["properties"] = pa.array([[("k", "v"), ("k", "w")]] * count, pa.map_(pa.string(), pa.string()))
    columns["box"] = [{"x": 1}] * count
    columns["box.x"] = [LONG_TEXT] * count
    pyarrow.parquet.write_table(pa.table(columns), "table.parquet")
    return "table.parquet"


def write_awkward_workbook(rows):
    workbook = openpyxl.Workbook()
    workbook.active.append(["image", "obj", "attr", "valid to"])
    for row in rows:
        workbook.active.append([row["image"], row["obj"], row["attr"], datetime.datetime.max])
    workbook.save("table.xlsx")
    return "table.xlsx"


@pytest.mark.parametrize("write_table", [write_awkward_parquet, write_awkward_workbook])
def test_an_unused_column_never_stops_a_table(cli, products, write_table):
    result = cli.run_json("data", "init", write_table([row for rows in products for row in rows]))
    assert ([column["name"] for column in result["columns"]], result["images"]) == (["obj", "attr"], 96)
    cli("data", "split", "dataset.toml", "--out", "split.csv")
    assert len(read_rows("split.csv")) == 96


@pytest.mark.parametrize("column", ["variants", "properties", "box"])
def test_a_nested_label_column_is_refused_by_name(cli, products, column):
    path = write_awkward_parquet([row for rows in products for row in rows])
    message = cli.get_refusal("data", "init", path, "--attr-column", column)
    assert f"'{column}'" in message and "nested" in message


def test_columns_that_cannot_be_guessed_are_named(cli, products):
    path = write_rows("table.csv", [{"image": row["image"], "price": 1} for rows in products for row in rows])
    assert "also needs --obj-column," in cli.get_refusal("data", "init", path)


@pytest.mark.parametrize("separator", [";", "/", ", "])
def test_several_values_that_are_typed_after_init_are_divided(cli, products, separator):
    rows = [row for rows in products for row in rows]
    cli("data", "init", write_rows("table.csv", rows))
    rows[0]["attr"] = f"red{separator}green"
    rows[1]["attr"] = f"green{separator}red"
    write_rows("table.csv", rows)
    dataset, labels = load_labels()
    assert len(dataset.attrs) == 4 and labels["000.png"][1] == labels["001.png"][1] == ["green", "red"]


def test_only_labelled_rows_are_counted_and_each_accuracy_has_an_interval(cli, products, tiny_backbone):
    rows = [{name: row[name] for name in ("image", "attr", "obj")} for rows in products for row in rows]
    write_rows("labelled.csv", rows[::2])
    write_rows("sheet.csv", [row | {"attr": "", "obj": ""} if index % 2 else row for index, row in enumerate(rows)])
    results = []
    for name in ("labelled", "sheet"):
        cli("data", "init", f"{name}.csv", "--out", f"{name}.toml")
        cli("extract", "--data", f"{name}.toml", "--backbone", tiny_backbone, "--for", "best")
        results.append(cli.run_json("train", "--data", f"{name}.toml", *format_set_options(FAST_SETTINGS["best"])))
        assert sum(cli.run_json("data", "check", f"{name}.toml")["images"].values()) == 48
    assert results[0]["tags"] == results[1]["tags"]

    tags = results[1]["tags"]["test"]
    for metrics in (tags, tags["pair"], *tags["columns"].values()):
        interval = metrics["interval"]
        assert interval["low"] <= metrics["accuracy"] <= interval["high"] and interval["high"] - interval["low"] > 20
    assert f"{interval['low']:.1f} to {interval['high']:.1f}" in cli("eval", results[1]["run"]).out


def write_import(cli, name, first_id):
    """Describe and import a table with numeric ids and no image files."""
    rng = np.random.default_rng(first_id)
    labels = rng.integers([4, 3], size=(200, 2))
    rows = [{"id": first_id + row, "colour": f"c{a}", "category": f"k{o}"} for row, (a, o) in enumerate(labels)]
    result = cli.run_json("data", "init", write_rows(f"{name}.csv", rows), "--out", f"{name}.toml")
    assert [problem["kind"] for problem in result["problems"]] == ["no_images"]
    pooled = np.hstack([np.eye(4)[labels[:, 0]], np.eye(3)[labels[:, 1]]]) + 0.1 * rng.normal(size=(200, 7))
    np.savez(f"{name}.npz", image=first_id + np.arange(200), pooled=pooled)
    return rows


def test_a_description_imports_by_its_own_ids_and_a_run_reads_a_second_import(cli):
    write_import(cli, "first", 1000)
    cli("cache", "import", "first.npz", "--data", "first.toml", "--backbone", "custom")
    cli("train", "--data", "first.toml", "--backbone", "custom", "--out", "run")

    rows = write_import(cli, "second", 5000)
    assert "czsl cache import" in cli.get_refusal("eval", "run", "--data", "second.toml")
    cli("cache", "import", "second.npz", "--data", "second.toml", "--backbone", "custom")
    tags = cli.run_json("eval", "run", "--data", "second.toml")["tags"]
    assert tags["images"] == 200 and tags["accuracy"] > 90
    best_row = int(cli.run_json("search", "run", "c1 k2", "--data", "second.toml")[0]["image"]) - 5000
    assert (rows[best_row]["colour"], rows[best_row]["category"]) == ("c1", "k2")

    cli("cache", "remove", "--data", "second.toml")
    cli("eval", "run")


def test_a_description_with_image_files_imports_by_its_ids(cli, products):
    rows = [row | {"image": Path(row["image"]).stem} for rows in products for row in rows]
    cli("data", "init", write_rows("table.csv", rows))
    pooled = np.random.default_rng(0).normal(size=(96, 8)).astype(np.float16)
    np.savez("all.npz", image=[row["image"] for row in rows], pooled=pooled)
    cli("cache", "import", "all.npz", "--data", "dataset.toml", "--backbone", "custom")
    assert np.array_equal(czsl_cache.read_features("dataset.toml", "custom")["features"], pooled)


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize("reference", ["sku", "id"])
def test_a_woocommerce_variation_joins_its_parent(cli, products, suffix, reference):
    rows = []
    for number, (main, *photos) in enumerate(products):
        sku = f"s{number}" if reference == "sku" else ""
        parent = {"ID": number + 1, "SKU": sku, "Parent": "", "Images": main["image"], "Colour": main["attr"]}
        rows.append(parent | {"Categories": f"Shapes, Shapes > {main['obj']}" + ", Sale" * (number % 2)})
        for photo in photos:
            variation = {"ID": 100 + len(rows), "SKU": sku and f"v{len(rows)}", "Parent": sku or f"id:{number + 1}"}
            rows.append(variation | {"Images": photo["image"], "Colour": photo["attr"], "Categories": ""})
    write_rows("table.csv", rows)
    workbook = openpyxl.Workbook()
    for cells in [rows[0].keys(), *(row.values() for row in rows)]:
        workbook.active.append(list(cells))
    workbook.save("table.xlsx")
    cli("data", "init", f"table.{suffix}")

    dataset, labels = load_labels()
    assert_products_are_whole(products, dataset)
    assert labels == {row["image"]: [[f"Shapes > {row['obj']}"], [row["attr"]]] for rows in products for row in rows}
    cli("data", "split", "dataset.toml", "--out", "split.csv")
    copy, copied_labels = load_labels("split.toml")
    assert copied_labels == labels and np.array_equal(copy.groups, dataset.groups)


def test_a_shopify_option_labels_the_photo_of_its_variant(cli, products):
    rows = []
    expected = {}
    for number, photos in enumerate(products):
        images = [photo["image"] for photo in photos]
        variants = [(size, *variant) for variant in [("Black", images[2]), ("Red", images[0])] for size in "789"]
        expected |= dict(zip(images, [["Red"], [], ["Black"], []], strict=True))
        for index, (size, colour, variant_image) in enumerate(variants):
            product = {"Type": photos[0]["obj"], "Option1 Name": "Shoe size", "Option2 Name": "Color"}
            row = {"Handle": f"item-{number}", **(dict.fromkeys(product, "") if index else product)}
            row |= {"Option1 Value": size, "Option2 Value": colour, "Image Src": [*images, "", ""][index]}
            rows.append(row | {"Variant Image": f"{variant_image}?v=1"})
    result = cli.run_json("data", "init", write_rows("table.csv", rows))
    assert [column["name"] for column in result["columns"]] == ["Type", "Option2 Value"]
    assert [problem["items"] for problem in result["problems"]] == [["row 6 and 47 more: (blank)"]]
    cli("data", "split", "dataset.toml", "--out", "split.csv")
    for data in ("dataset.toml", "split.toml"):
        assert {image: labels[1] for image, labels in load_labels(data)[1].items()} == expected


def test_predict_refuses_a_parquet_file_before_it_loads_the_run(cli):
    Path("test.parquet").touch()
    assert "is a table" in cli.get_refusal("predict", "no-run", "test.parquet")
