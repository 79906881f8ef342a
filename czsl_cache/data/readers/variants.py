"""The rows that Shopify and WooCommerce export for a product's variants."""

import re
from collections import Counter
from dataclasses import replace

from ..description import Description
from .products import ensure_group_column
from .table import Table, normalize_title

_SHOPIFY_IMAGE = "Image Src"
_SHOPIFY_VARIANT_IMAGE = "Variant Image"
_WOOCOMMERCE_IMAGE = "Images"
_OPTION_VALUE = re.compile(r"((?:option|attribute)\d+)values?")


def may_have_variants(image_name: str) -> bool:
    """Return whether a table with this image column needs more columns than its description names."""
    return normalize_title(image_name) in map(normalize_title, (_SHOPIFY_IMAGE, _WOOCOMMERCE_IMAGE))


def is_shopify_export(table: Table, image_name: str) -> bool:
    return normalize_title(image_name) == normalize_title(_SHOPIFY_IMAGE) and table.has_columns(["Handle"])


def is_option_title(title: str) -> bool:
    return bool(_OPTION_VALUE.fullmatch(normalize_title(title)))


def join_variations(table: Table, description: Description) -> tuple[Table, Description]:
    """Return `table` with each WooCommerce variation in its parent's group, and with its labels where it has none.

    `Parent` is the parent's SKU or, if it has none, `id:` and its ID.
    """
    is_export = table.has_columns([_WOOCOMMERCE_IMAGE, "Parent"]) and may_have_variants(description.column_names[0])
    if not is_export or not any(parents := table.get_column("Parent")):
        return table, description
    rows_by_reference: dict[str, int] = {}
    for name, prefix in (("SKU", ""), ("ID", "id:")):
        cells = table.get_column(name) if table.has_columns([name]) else []
        for row_index, cell in enumerate(cells):
            if cell and not parents[row_index]:
                rows_by_reference.setdefault(prefix + cell, row_index)
    if rows_by_reference.keys().isdisjoint(parents):
        return table, description

    table, description = ensure_group_column(table, description)
    group_index = table.require_column(str(description.group_column))
    inherited_indices = [
        table.require_column(name) for name in (*description.label_names, description.set_column) if name
    ]
    rows = [list(row) for row in table.rows]
    for row, reference in zip(rows, parents, strict=True):
        if reference in rows_by_reference:
            parent = rows[rows_by_reference[reference]]
            parent[group_index] = parent[group_index] or reference
            row[group_index] = parent[group_index]
            for index in inherited_indices:
                row[index] = row[index] or parent[index]
    return replace(table, rows=rows), description


def attach_variant_options(table: Table, image_name: str) -> Table:
    """Return `table` with each Shopify option on the row of the photo that shows it.

    A row has a product's n-th variant and its n-th photo, which are unrelated. Where an option varies within a
    product, a photo gets the value of the variants that name it in `Variant Image`, if they agree, and otherwise none.
    """
    if not is_shopify_export(table, image_name) or not table.has_columns([_SHOPIFY_VARIANT_IMAGE]):
        return table
    handles = table.get_column("Handle")
    photos, variant_photos = (
        [(handle, url.partition("?")[0]) for handle, url in zip(handles, table.get_column(name), strict=True)]
        for name in (_SHOPIFY_IMAGE, _SHOPIFY_VARIANT_IMAGE)
    )
    for title in table.header:
        if not is_option_title(title):
            continue
        cells = table.get_column(title)
        value_counts = Counter(handle for handle, cell in set(zip(handles, cells, strict=True)) if cell)
        values: dict[tuple[str, str], str] = {}
        for photo, cell in zip(variant_photos, cells, strict=True):
            values[photo] = cell if values.get(photo, cell) == cell else ""
        for row, (handle, url) in enumerate(photos):
            if value_counts[handle] > 1:
                cells[row] = values.get((handle, url), "") if url else ""
        table = table.with_column(title, cells)
    # Each option now describes its own row's photo, so a copy that `data split` writes is read alike.
    return table.with_column(_SHOPIFY_VARIANT_IMAGE, table.get_column(_SHOPIFY_IMAGE))


def is_size_option(table: Table, title: str) -> bool:
    """Return whether `title` has the values of an option that is most often named as a size, which no photo shows."""
    match = _OPTION_VALUE.fullmatch(normalize_title(title))
    if not match or not table.has_columns([name_title := f"{match[1]}name"]):
        return False
    names = [name.casefold() for name in table.get_column(name_title) if name]
    return 2 * sum("size" in name for name in names) > len(names)
