import math
import re
import tracemalloc
from pathlib import Path

import pytest
from helpers import write_rows
from hypothesis import given
from hypothesis import strategies as st

from czsl_cache import UserError
from czsl_cache.data.dataset import TEST, TRAIN, VAL
from czsl_cache.data.loading import load_dataset
from czsl_cache.data.readers.encoding import decode_text
from czsl_cache.data.readers.table import read_table
from czsl_cache.data.schema import MAX_PAIRS, MAX_WORDS
from czsl_cache.images.reader import ImageReader

CLEAN = "image,attr,obj,set\na/1.jpg,Navy Blue,café,train\na/2.jpg,None,01,val\nb/3.jpg,Navy Blue,01,test\n"
ROWS = [("a/1.jpg", "Navy Blue", "café", TRAIN), ("a/2.jpg", "None", "01", VAL), ("b/3.jpg", "Navy Blue", "01", TEST)]
FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16-le": CLEAN.encode("utf-16-le"),
    "utf-16-be": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "windows": CLEAN.replace("\n", "\r\n").replace("/", "\\"),
    "old mac": CLEAN.replace("\n", "\r"),
    "spellings": CLEAN.replace("image,attr,obj,set", "File Name,ATTRIBUTE,Object,Split").replace("val", "Validation"),
    "order": "\n".join(",".join([*line.split(",")[::-1], "x"]) for line in CLEAN.splitlines()),
    "empty rows": "\n,,,\n" + CLEAN.replace("\n", "\n\n , ,,\n"),
    "spaces": CLEAN.replace(",", " , ").replace("Navy Blue", "Navy\xa0 Blue"),
    "quotes": "\n".join(", ".join(f'"{cell}"' for cell in line.split(",")) for line in CLEAN.splitlines()),
    "title": "Shoes, spring\nsep=;\n\n" + CLEAN.replace(",", ";"),
    "letter case": CLEAN.replace("3.jpg,Navy Blue", "3.jpg,navy blue"),
    "decomposed accent": CLEAN.replace("é", "e\u0301"),
    "dot paths": CLEAN.replace("a/", "./a/"),
    "joined files": ("\ufeff" + CLEAN) * 2,
    "invisible characters": CLEAN.replace("Blue,01", "Blue\u200b,01\0"),
}


def load_content(tmp_path, content):
    (tmp_path / "labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_dataset(tmp_path, tmp_path)


@pytest.mark.parametrize("form", FORMS)
def test_table_variants_give_the_same_rows(tmp_path, form):
    dataset = load_content(tmp_path, FORMS[form])
    rows = zip(dataset.images, dataset.pair, dataset.split, strict=True)
    assert [(image, *dataset.vocabulary.names(pair), split) for image, pair, split in rows] == ROWS


@pytest.mark.parametrize(
    "content, message",
    [
        (CLEAN.replace("None", ""), "line 3: the attribute is blank"),
        (CLEAN.replace("None", '"red, blue"'), "line 3: 'red, blue' looks like several"),
        (CLEAN.replace("None", "red;blue"), "line 3: 'red;blue' looks like several"),
        (CLEAN.replace("None", "red,blue"), r"more cells(.|\n)*line 3"),
        (CLEAN.replace("val", "holdout"), "line 3: the split is 'holdout'"),
        (CLEAN.replace("val", ""), "line 3: the split is ''"),
        (CLEAN.replace("attr", "colour"), "no header row"),
        (CLEAN.replace(",set", ",attr"), "two columns"),
        ("image,attr,obj\n", "no rows"),
        ("", "no header row"),
        (b"PK\x03\x04\x00\x00\xff\xfe", "CSV UTF-8"),
        (
            'image,attr,obj,note\n1.jpg,red,"hat,5 inch\n2.jpg,red,cap,\n3.jpg,blue,cap,\n',
            "line 2: a quote is never closed",
        ),
    ],
)
def test_invalid_or_ambiguous_table_is_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        load_content(tmp_path, content)


def test_file_names_are_matched_after_normalization(tmp_path):
    long_name = ("a%20b, \"c\" 'd' " * 20)[:226] + ".jpg"
    for name in (f"images/ancient building/{long_name}", "images/IMG_1.JPG", "e\u0301.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text(name)
    names = [f"ancient_building/{long_name}", "img_1.jpg", "é.png"]
    write_rows(tmp_path / "labels.csv", [{"image": name, "attr": "a", "obj": "o"} for name in names])
    dataset = load_dataset(tmp_path, tmp_path)
    assert dataset.images.tolist() == names
    assert all(map(ImageReader(dataset.roots).find_path, names))
    assert ImageReader(dataset.roots).find_path("img_2.jpg") is None


def test_exact_file_name_takes_precedence_over_normalized_match(tmp_path):
    for name in ("set/A/x.jpg", "set/images/a/x.jpg", "set/b/Y.jpg", "set/b/y.JPG", "beside/z.jpg"):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "set/b/loop").symlink_to("loop")
    find = ImageReader([tmp_path / "set", tmp_path / "set/images"]).find_path
    names = ("a/x.jpg", "B/Y.jpg", "../Beside/Z.jpg", f"{tmp_path}/beside/z.jpg")
    assert [Path(find(name)).read_text() for name in names] == [
        "set/images/a/x.jpg",
        "set/b/Y.jpg",
        *["beside/z.jpg"] * 2,
    ]
    assert [find(name) for name in ("b/y.jpg", "b", "c/x.jpg", "A/x.jpg/x.jpg")] == [None] * 4


def test_files_are_found_in_a_directory_without_read_permission(tmp_path, monkeypatch):
    def raise_permission_error(path):  # Permissions would not stop a test that runs as root.
        raise PermissionError(path)

    (tmp_path / "a").mkdir()
    (tmp_path / "a/x.jpg").touch()
    monkeypatch.setattr("os.scandir", raise_permission_error)
    found = list(map(ImageReader([tmp_path]).find_path, ("a/x.jpg", "a/y.jpg", "b/x.jpg", "a")))
    assert found == [str(tmp_path / "a/x.jpg"), None, None, None]


@pytest.mark.parametrize("replacement", ["_", None])
@pytest.mark.parametrize("character", '?*:<>|"')
def test_a_name_that_windows_changed_is_found(tmp_path, character, replacement):
    path = tmp_path / "Inc" / f"{replacement or chr(0xF000 + ord(character))}url=1.jpg"
    path.parent.mkdir()
    path.touch()
    find = ImageReader([tmp_path]).find_path
    assert find(f"Inc./{character}url=1.jpg") == str(path)
    assert find("Inc./url=1.jpg") is None


@pytest.mark.parametrize("ascii_row_count", [0, 20_000])
@pytest.mark.parametrize(
    "encoding, expected_name, attrs, objs",
    [
        ("gbk", "GB18030", ["红色", "蓝色", "皮革"], ["靴子", "凉鞋", "帽子"]),
        ("shift_jis", "CP932", ["赤い", "青い", "革"], ["ブーツ", "サンダル", "帽子"]),
        ("cp1251", "Windows-1251", ["красный", "синий", "кожаный"], ["сапоги", "туфли", "шляпа"]),
        ("cp1252", "Windows-1252", ["grün", "weiß", "crème"], ["Mütze", "béret", "Gürtel"]),
        ("cp1250", "Windows-1250", ["żółty", "skórzany", "brązowy"], ["sandały", "buty", "płaszcz"]),
        ("utf-8", "utf-8", ["红色", "синий", "crème"], ["ブーツ", "béret", "hat"]),
    ],
)
def test_the_encoding_is_detected(tmp_path, encoding, expected_name, attrs, objs, ascii_row_count):
    pairs = [("red", "hat")] * ascii_row_count + list(zip(attrs, objs, strict=True))
    rows = [[f"photos/IMG_{index}.jpg", *pair] for index, pair in enumerate(pairs)]
    (tmp_path / "labels.csv").write_text("\n".join(map(",".join, [["image", "attr", "obj"], *rows])), encoding)
    table = read_table(tmp_path / "labels.csv", ("image", "attr", "obj"))
    assert (table.rows, table.encoding) == (rows, expected_name)


@pytest.mark.parametrize("second_word", ["hat", "café", "Gürtel"])
@pytest.mark.parametrize(
    "word", ["crêpe", "café", "señor", "größe", "suède", "naïve", "œil", "piña", "maçã", "ÉTÉ", "à pois", "5 €", "rød"]
)
def test_few_western_words_are_read_as_windows_1252(word, second_word):
    text = f"image,attr,obj\r\n1.jpg,{word},{second_word}\r\n"
    assert decode_text(text.encode("cp1252"))[:2] == (text, "Windows-1252")


@pytest.mark.parametrize(
    "encoding, word",
    [("gbk", "红"), ("gbk", "T恤"), ("shift_jis", "帽子"), ("cp1251", "туфли"), ("cp1250", "płaszcz")],
)
def test_single_word_of_another_code_page_is_not_read_as_western(encoding, word):
    text = f"image,attr,obj\r\n1.jpg,red,{word}\r\n"
    assert decode_text(text.encode(encoding))[0] == text


@pytest.mark.parametrize(
    "attr_count, obj_count", [(MAX_WORDS + 1, 2), (2, MAX_WORDS + 1), (math.isqrt(MAX_PAIRS) + 1,) * 2]
)
def test_oversized_label_space_is_refused_before_any_allocation_per_pair(tmp_path, attr_count, obj_count):
    lines = (f"{row}.jpg,a{row % attr_count},o{row % obj_count}\n" for row in range(max(attr_count, obj_count)))
    content = "image,attr,obj\n" + "".join(lines)
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=f"{attr_count:,} attributes and {obj_count:,} objects. The limits are"):
            load_content(tmp_path, content)
        assert tracemalloc.get_traced_memory()[1] < MAX_PAIRS
    finally:
        tracemalloc.stop()


def test_label_space_at_the_limits_is_accepted(tmp_path):
    lines = (f"{row}.jpg,a{row},o{row % (MAX_PAIRS // MAX_WORDS)}\n" for row in range(MAX_WORDS))
    assert load_content(tmp_path, "image,attr,obj\n" + "".join(lines)).pair_count == MAX_PAIRS


@given(st.sampled_from(["", "+AGE-", "~{", "\x1b$B", "GIF89aé", "\0", '<meta charset="koi8-r">']), st.text())
def test_valid_utf8_is_never_misread(prefix, text):
    assert decode_text(f"{prefix}a{text}".encode())[0] == f"{prefix}a{text}"


def test_a_late_change_of_encoding_is_refused(tmp_path):
    content = ("image,attr,obj\n" + "1.jpg,crème,hat\n" * 3000).encode() + "2.jpg,crème,hat\n".encode("cp1252")
    with pytest.raises(UserError, match=r"line 3002: .* mixes encodings"):
        load_content(tmp_path, content)


@pytest.mark.parametrize("column", ["a/2.jpg", "None", "01"])
@pytest.mark.parametrize(
    "value", ["#REF!", "#N/A", "#DIV/0!", "#NAME?", "#VALUE!", "#SPILL!", "#NV", "#¡REF!", "#ЗНАЧ!", "Err:502", "#####"]
)
def test_a_spreadsheet_error_is_refused(tmp_path, column, value):
    with pytest.raises(UserError, match=r"line 3: the \w+ is the spreadsheet error"):
        load_content(tmp_path, CLEAN.replace(column, value))


@pytest.mark.parametrize("label", ["#FF0000", "#1", "#sale!", "#NEW"])
def test_a_label_may_start_with_a_number_sign(tmp_path, label):
    assert label in load_content(tmp_path, CLEAN.replace("None", label)).attrs


def format_notes_table(notes, note_index, extension):
    rows = [["image", "attr", "obj"], *([f"{index}{extension}", "red", "hat"] for index in range(len(notes)))]
    for row, note in zip(rows, ["note", *notes], strict=True):
        row.insert(note_index, note)
    return "".join(",".join(row) + "\r\n" for row in rows)


@pytest.mark.parametrize("extension", [".jpg", ""])
@pytest.mark.parametrize("note_index", [0, 1, 3])
@pytest.mark.parametrize("notes", [['"big', 'heel 3"'], ['"big', "", "x", 'heel 3"'], ['"big', '3" heel'], ['"', '"']])
def test_stray_quotes_in_an_unused_column_are_text(tmp_path, notes, note_index, extension):
    dataset = load_content(tmp_path, format_notes_table(notes, note_index, extension))
    assert dataset.images.tolist() == [f"{index}{extension}" for index in range(len(notes))]


@pytest.mark.parametrize("extension", [".jpg", ""])
@pytest.mark.parametrize("note_index", [0, 1, 3])
def test_stray_quotes_beside_needed_quotes_are_refused(tmp_path, note_index, extension):
    with pytest.raises(UserError, match="lines 3 to 4: stray quotes"):
        load_content(tmp_path, format_notes_table(["", '"big', '"a, b"', ""], note_index, extension))


def test_a_refusal_for_surplus_cells_names_every_line(tmp_path):
    rows = [f"{index}.jpg,{'red,blue' if index % 3 else 'red'},hat\n" for index in range(60)]
    with pytest.raises(UserError) as error:
        load_content(tmp_path, "image,attr,obj\n" + "".join(rows))
    assert re.findall(r"line (\d+)", str(error.value)) == [str(index + 2) for index in range(60) if index % 3]


@pytest.mark.parametrize(
    "encoding, words",
    [
        ("cp1250", "Żółty"), ("cp1250", "Żółty Biały"), ("cp1250", "Červená"), ("cp1250", "hnědá Zelená"),
        ("cp1250", "ezüst női"), ("cp1254", "şapka"), ("cp1257", "mėlyna"), ("cp1255", "אדום לבן"),
        ("cp949", "파랑 흰색"), ("cp1256", "أخضر حذاء"), ("mac_roman", "Grün doré"),
    ],
)  # fmt: skip
def test_a_short_table_is_read_correctly_or_refused_with_the_option(tmp_path, encoding, words):
    path = tmp_path / "labels.csv"
    path.write_text("image,attr,obj,note\n" + "".join(f"1.jpg,{word},hat,\n" for word in words.split()), encoding)
    try:
        assert read_table(path, ("image", "attr")).get_column("attr") == words.split()
    except UserError as error:
        assert "uncertain" in str(error) and "`encoding`" in str(error)
    assert read_table(path, ("image", "attr"), encoding).get_column("attr") == words.split()
    assert read_table(path, ("image", "obj")).get_column("obj")[0] == "hat"


@pytest.mark.parametrize("extension", [".jpg", ""])
@pytest.mark.parametrize("note_index", [0, 1, 3])
def test_multi_line_cells_are_read(tmp_path, note_index, extension):
    notes = ['"one\ntwo"', '"soft\n\nwarm, dry\nheel 3"""', '"compare\nwith 7.jpg\n"', 'heel 3"']
    if extension:
        notes.append('"soft, warm, dry, light\nblack, white, tan, grey\nS, M, L, XL"')
    dataset = load_content(tmp_path, format_notes_table(notes, note_index, extension))
    assert dataset.images.tolist() == [f"{index}{extension}" for index in range(len(notes))]
