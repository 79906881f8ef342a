"""The package works with either interface of tokenizers, and beside transformers."""

import json
from pathlib import Path

import open_clip
import pytest
from helpers import FAST_SETTINGS, TINY_CONFIG
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file

import czsl_cache
from czsl_cache.backbones.text.tokenizer import fetch_tokenizer_json, load_tokenizer

FIXTURES = Path(__file__).parents[1] / "fixtures/tokenizers"


@pytest.mark.parametrize(
    "name, expected",
    [("bpe", [11, 3, 12, 13, 9, 3, 2, 1, 0, 0, 0, 0]), ("unigram", [14, 12, 13, 9, 3, 2, 1, 0, 0, 0, 0, 0])],
)
def test_a_tokenizer_stored_by_0_2_0_gives_the_same_ids(name, expected):
    """The fixtures have the components of SigLIP2's and SigLIP's tokenizers, as tokenizers 1.0 serialises them."""
    assert load_tokenizer((FIXTURES / f"{name}.json").read_text()).encode("red  boot x").ids == expected


@pytest.mark.slow
def test_siglip2s_tokenizer_equals_open_clips():
    pytest.importorskip("transformers")
    prompts = ["a photo of suede boots", "a photo of café 靴"]
    tokenizer = load_tokenizer(fetch_tokenizer_json("timm/ViT-B-16-SigLIP2", None, 64))
    directory = Path(hf_hub_download("timm/ViT-B-16-SigLIP2", "tokenizer.json")).parent
    expected = open_clip.tokenizer.HFTokenizer(str(directory), context_length=64)(prompts)
    assert [tokenizer.encode(prompt).ids for prompt in prompts] == expected.tolist()


def test_a_model_with_a_hugging_face_text_tower_trains(tmp_path, folders, dataset_directory):
    transformers = pytest.importorskip("transformers")
    bert_config = transformers.BertConfig(
        vocab_size=20, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
    )
    transformers.BertModel(bert_config).save_pretrained(tmp_path / "bert")
    text_config = {"hf_model_name": str(tmp_path / "bert"), "hf_proj_type": "linear", "hf_pooler_type": "mean_pooler"}
    config = TINY_CONFIG | {"text_cfg": text_config}
    directory = tmp_path / "model"
    directory.mkdir()
    save_file(open_clip.CustomTextCLIP(**config).state_dict(), directory / "open_clip_model.safetensors")
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": {}}))

    backbone = f"open_clip:local-dir:{directory}"
    assert czsl_cache.extract(dataset_directory, backbone)[0]["encoded"] == 96
    run = czsl_cache.train("best", dataset_directory, backbone, settings=FAST_SETTINGS["best"])["run"]
    [result] = czsl_cache.load_run(run).predict(dataset_directory / "images/000.png")
    assert 0 < result["attrs"][0]["probability"] <= 1
