"""A confusion matrix as the template's variables."""

from collections import Counter
from collections.abc import Mapping, Sequence

from ...data.schema import UNKNOWN

MAX_MATRIX_LABELS = 20
_NONE_TITLE = "(none)"


def describe_confusions(title: str, names: Sequence[str], counts: Mapping[tuple[int, int], int]) -> dict[str, object]:
    """Return the matrix of the labels with the most errors. `counts` is by (label, prediction), or UNKNOWN for none."""
    totals: Counter[int] = Counter()
    error_counts: Counter[int] = Counter()
    for (label, prediction), count in counts.items():
        totals[label] += count
        if label != prediction:
            error_counts.update({label: count, prediction: count})

    shown = sorted(sorted(range(len(names)), key=lambda label: -error_counts[label])[:MAX_MATRIX_LABELS])
    is_truncated = len(shown) < len(names)
    if error_counts[UNKNOWN]:
        shown.append(UNKNOWN)
    titles = {label: _NONE_TITLE if label == UNKNOWN else names[label] for label in shown}

    rows = []
    for label in filter(totals.get, shown):
        row_counts = {prediction: counts.get((label, prediction), 0) for prediction in shown}
        rows.append((titles[label], [(count, count / totals[label], p == label) for p, count in row_counts.items()]))
    return {"title": title, "header": list(titles.values()), "rows": rows, "is_truncated": is_truncated}
