import pytest

from czsl_cache.analysis.query import QueryParser
from czsl_cache.data.schema import ColumnSchema

BOOTS = "Boots.Ankle|Boots.Knee.High|Boots.Mid-Calf"
COLUMNS = [
    ColumnSchema(
        "Type",
        [*BOOTS.split("|"), "Shoes.Heels", "Shoes.Clogs.and.Mules", "Sandals", "Dress", "Shorts", "Scarf", "orange"],
        False,
    ),
    ColumnSchema(
        "Material", ["Leather", "Faux.Leather", "Faux.Fur", "Suede", "Hair.Calf", "orange", "short", "Crêpe"], False
    ),
    ColumnSchema("Insole", ["Leather", "Memory Foam", "Padded", "No Insole"], True),
    ColumnSchema("Gender", ["Men", "Women", "Babies"], False),
]


def parse_query(text, known_values=None):
    parser = QueryParser(COLUMNS, known_values or [range(len(column.values)) for column in COLUMNS])
    terms, unknown_words = parser.parse_query(text)
    conditions = [
        f"{COLUMNS[column].name}{'!' * is_negated}=" + "|".join(COLUMNS[column].values[i] for i in sorted(values))
        for column, values, is_negated in terms
    ]
    return " ".join(conditions), unknown_words


@pytest.mark.parametrize(
    "text, expected",
    [
        ("suede boots", f"Material=Suede Type={BOOTS}"),
        ("A photo of a SUEDE boot", f"Material=Suede Type={BOOTS}"),
        ("faux leather ankle boots", "Material=Faux.Leather Type=Boots.Ankle"),
        ("Faux.Leather Boots.Ankle", "Material=Faux.Leather Type=Boots.Ankle"),
        ("hair calf mid-calf boots", "Material=Hair.Calf Type=Boots.Mid-Calf"),
        ("knee high boots", "Type=Boots.Knee.High"),
        ("leather sandal", "Material=Leather Type=Sandals"),
        ("faux clogs", "Material=Faux.Leather|Faux.Fur Type=Shoes.Clogs.and.Mules"),
        ("clogs and mules", "Type=Shoes.Clogs.and.Mules"),
        ("women's dresses", "Gender=Women Type=Dress"),
        ("baby scarves", "Gender=Babies Type=Scarf"),
        ("man", "Gender=Men"),
        ("CRE\u0302PE dress", "Material=Crêpe Type=Dress"),
        ("short dress", "Material=short Type=Dress"),
        ("shorts", "Type=Shorts"),
        ("orange", "Type=orange"),
        ("orange dress", "Material=orange Type=Dress"),
        ("heels with a leather insole", "Type=Shoes.Heels Insole=Leather"),
        ("padded memory foam", "Insole=Padded Insole=Memory Foam"),
        ("padded or memory foam", "Insole=Memory Foam|Padded"),
        ("leather or suede", "Material=Leather|Suede"),
        ("heels, sandals", "Type=Shoes.Heels|Sandals"),
        ("sandals without memory foam", "Type=Sandals Insole!=Memory Foam"),
        ("no insole", "Insole=No Insole"),
    ],
)
def test_known_words_become_conditions(text, expected):
    assert parse_query(text) == (expected, [])


@pytest.mark.parametrize(
    "text, expected",
    [
        ("red suede boots", (f"Material=Suede Type={BOOTS}", ["red"])),
        ("high heels", ("Type=Shoes.Heels", ["high"])),
        ("faux suede", ("Material=Suede", ["faux"])),
        ("a blue umbrella", ("", ["blue", "umbrella"])),
        (" ?! the ", ("", [])),
    ],
)
def test_other_words_are_passed_to_the_text_tower(text, expected):
    assert parse_query(text) == expected


def test_a_value_without_training_images_is_unknown():
    assert parse_query("suede sandals", [[5], [0], [], []]) == ("Type=Sandals", ["suede"])


def test_singular_and_plural_values_of_a_column_remain_distinct():
    parser = QueryParser([ColumnSchema("Type", ["Flat", "Flats", "Slipper Flats"], False)], [range(3)])
    assert [parser.parse_query(text).terms[0].values for text in ("flat", "flats")] == [{0}, {1, 2}]


@pytest.mark.parametrize("label", ["Tshirts", "T-Shirts", "T shirt"])
@pytest.mark.parametrize("spelling", ["t-shirt", "T-Shirts", "tshirt", "t shirt"])
def test_a_compound_matches_in_any_spelling(label, spelling):
    columns = [ColumnSchema("Type", ["Shirts", label], False), ColumnSchema("Colour", ["Red"], False)]
    terms, unknown_words = QueryParser(columns, [[0, 1], [0]]).parse_query(f"red {spelling}")
    assert ([(term.column, set(term.values)) for term in terms], unknown_words) == ([(1, {0}), (0, {1})], [])


@pytest.mark.parametrize("colours, expected", [(["Blue", "Navy Blue"], {1}), (["Navy", "Navy Blue"], {0})])
def test_the_first_word_of_an_attribute_names_it_unless_it_is_a_label(colours, expected):
    columns = [ColumnSchema("Type", ["Shirts"], False), ColumnSchema("Colour", colours, False)]
    terms, unknown_words = QueryParser(columns, [[0], [0, 1]]).parse_query("navy shirt")
    assert (terms[0].column, terms[0].values, unknown_words) == (1, expected, [])
