"""A memo returns a stored result only for the same key and the same code."""

import torch
from helpers import create_test_model

from czsl_cache.cache import memo
from czsl_cache.cache.memo import Memo


def load_value(directory, key, computed_value, **options):
    tensors = Memo.create(directory, key, **options).load_or_compute(lambda: {"value": torch.tensor(computed_value)})
    return tensors["value"].item()


def test_a_result_is_reused_only_for_its_key(tmp_path):
    assert load_value(tmp_path, ["a", 1], 1) == 1
    assert load_value(tmp_path, ["a", 2], 2) == 2
    assert load_value(tmp_path, ["a", 1], 3) == 1


def test_other_code_replaces_the_file(tmp_path, monkeypatch):
    load_value(tmp_path, "key", 1)
    monkeypatch.setattr(memo, "compute_package_digest", lambda: "other")
    assert load_value(tmp_path, "key", 2) == 2
    assert load_value(tmp_path, "key", 3) == 2
    assert len(list(tmp_path.iterdir())) == 1


def test_a_result_that_cannot_be_stored_is_computed_each_time(tmp_path):
    (tmp_path / "file").touch()
    for directory, options in [(tmp_path, {"max_bytes": 1}), (tmp_path / "file", {}), (None, {})]:
        assert load_value(directory, "key", 1, **options) == 1
        assert load_value(directory, "key", 2, **options) == 2


def test_heads_do_not_share_a_key(cached_folders, dataset_directory, tiny_backbone):
    def memoize_value(head, computed_value):
        model, _ = create_test_model(head, dataset_directory, tiny_backbone, cached_folders)
        return model.head.context.memoize("key", lambda: {"value": torch.tensor(computed_value)})["value"].item()

    assert memoize_value("best", 1) == 1
    assert memoize_value("csp", 2) == 2
    assert memoize_value("best", 3) == 1
