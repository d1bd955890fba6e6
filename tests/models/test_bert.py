import numpy as np
import pytest
from flax import nnx

from mirjax.models import Settings
from mirjax.models.families import bert
from mirjax.types.errors import CheckpointError
from support.encoder_checkpoints import (
    BERT_SIZES,
    encoder_hidden,
    load_family,
    make_bert_checkpoint,
    packed,
    rename_tensors,
)

# Token 1 is RoBERTa's padding, which a text may spell out.
TEXTS = [[5, 1, 9, 1, 200, 7], [17], np.random.default_rng(0).integers(2, 300, 62).tolist(), [1, 8, 9]]


def check(folder, expected, *, scan_layers=True):
    model = load_family(bert, bert.Bert, folder, scan_layers=scan_layers)
    _, _, starts, _ = inputs = packed(TEXTS, 80)
    hidden = np.asarray(nnx.jit(bert.Bert.encode)(model, *inputs))
    for start, own in zip(starts, expected, strict=False):
        np.testing.assert_allclose(hidden[start : start + len(own)], own, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("architecture", "scan_layers"), [("BertModel", False), ("XLMRobertaForMaskedLM", True)])
def test_packed_texts_match_transformers_on_each_alone(tmp_path, architecture, scan_layers):
    make_bert_checkpoint(tmp_path, architecture)
    check(tmp_path, [encoder_hidden(tmp_path, text) for text in TEXTS], scan_layers=scan_layers)


def test_an_old_checkpoint_with_a_head_loads(tmp_path):
    make_bert_checkpoint(tmp_path, "BertForMaskedLM")
    expected = [encoder_hidden(tmp_path, text) for text in TEXTS]
    rename_tensors(tmp_path, lambda name: [name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")])
    check(tmp_path, expected)


def test_roberta_has_fewer_positions_than_its_table():
    assert bert.read(Settings(BERT_SIZES)).context == 64
    assert bert.read(Settings(BERT_SIZES | {"model_type": "roberta"})).context == 62


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_act": "relu"},
        {"position_embedding_type": "relative_key"},
        {"is_decoder": True},
        {"num_attention_heads": 5},
        {"num_hidden_layers": 10**6},
        {"intermediate_size": 0},
        {"add_cross_attention": True},
        {"max_position_embeddings": 2, "model_type": "roberta"},
    ],
)
def test_a_field_that_cannot_run_is_named(change):
    with pytest.raises(CheckpointError, match=f"{next(iter(change))} must be"):
        bert.read(Settings(BERT_SIZES | change))
