"""`classify` gives the logits of transformers' `ForSequenceClassification` models."""

import logging
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mirjax
from mirjax.models import read_llama, registry
from mirjax.types.errors import ErrorCode
from support.adapters import make_adapter
from support.checkpoints import END, edit_json
from support.classifiers import class_logits, make_classifier_adapter, make_reranker, make_reward_model, rerank
from support.encoder_checkpoints import encoder_hidden, make_bert_checkpoint, make_t5_checkpoint
from support.engines import assert_idle, engine, greedy, random_prompts
from support.families import DECODERS
from support.marks import redundant

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
PAIRS = [("Who?", "A cat sleeps."), ["Ünï </s>", ""], ("", "b")]
IDS = random_prompts(75, 1, 12)
# transformers has no `ForSequenceClassification` class for these.
NO_CLASSIFIER = "qwen3.5-moe", "gemma4", "gemma4-moe", "gemma4-unified"
STEP = {"max_num_batched_tokens": 64}


@pytest.fixture(scope="module")
def reward(tmp_path_factory):
    return make_reward_model(tmp_path_factory.mktemp("reward"))


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return make_reranker(tmp_path_factory.mktemp("reranker"))


def assert_close(ours, theirs):
    assert ours.dtype == np.float32 and ours.shape == theirs.shape and np.isfinite(theirs).all()
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


def tensors_in(folder):
    return load_file(folder / "model.safetensors")


def with_tensors(folder, copy, tensors):
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    return copy


def test_a_decoder_classifies_texts_pairs_messages_and_token_ids(reward):
    llm, prompts = engine(reward), ["A cat sleeps.", *PAIRS, CHAT, *IDS]
    expected = class_logits(reward, prompts)
    assert_close(llm.classify(prompts), expected)
    labels = [result.label for result in llm.classify(prompts, details=True)]
    assert labels == [["bad", "fair", "good"][index] for index in expected.argmax(1)] and len(set(labels)) > 1
    assert_idle(llm)


def test_one_prompt_needs_no_list_and_two_strings_are_two_prompts(reward):
    llm = engine(reward)
    for prompt in ("A cat sleeps.", CHAT, IDS[2]):
        assert_close(llm.classify(prompt), class_logits(reward, [prompt]))
    assert_close(llm.classify(["a", "b"]), class_logits(reward, ["a", "b"]))
    assert_close(llm.classify(np.array([["a", "b"]])), class_logits(reward, [("a", "b")]))
    assert_close(llm.classify(mirjax.Prompt("a", priority=1)), class_logits(reward, ["a"]))
    noted = llm.classify(CHAT, chat_template_kwargs={"note": "!"}, details=True)[0]
    assert noted.tokens == llm.classify(CHAT, details=True)[0].tokens + 1
    assert llm.classify([]).shape == (0, 3)


@pytest.mark.parametrize("pad_token", [END, 7, None])
def test_a_decoders_head_reads_the_last_token_that_is_no_padding(reward, tmp_path, pad_token):
    edit_json(shutil.copytree(reward, tmp_path, dirs_exist_ok=True) / "config.json", pad_token_id=pad_token)
    prompts = [[3, 7, END], [END, 3, END, 4, 7, 7], [END] * 3, [7] * 3, [5, 6, *[END] * 40]]
    assert_close(engine(tmp_path).classify(prompts), class_logits(tmp_path, prompts))


@pytest.mark.parametrize("name", ["gemma3", *map(redundant, sorted(DECODERS.keys() - {"gemma3", *NO_CLASSIFIER}))])
def test_every_decoder_family_classifies(tmp_path, name):
    """With no `pad_token_id` in the config, the family's default applies, which in Gemma is 0."""
    family, settings = DECODERS[name]
    make_reward_model(tmp_path, family, **settings)
    if "pad_token_id" not in settings:
        edit_json(tmp_path / "config.json", "pad_token_id")
    llm, prompts = engine(tmp_path), [[*IDS[0][:28], 0, 0]]
    expected = class_logits(tmp_path, prompts)
    for _ in ("cold", "cached"):
        assert_close(llm.classify(prompts), expected)


def test_a_users_own_family_classifies(reward, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "FAMILIES", dict(registry.FAMILIES))
    monkeypatch.setattr(registry, "_REGISTERED", {})
    mirjax.register_model("MineForCausalLM", read_llama)
    names = {"architectures": ["MineForSequenceClassification"], "model_type": "mine"}
    edit_json(shutil.copytree(reward, tmp_path, dirs_exist_ok=True) / "config.json", "pad_token_id", **names)
    assert_close(engine(tmp_path).classify(IDS[2:]), class_logits(reward, IDS[2:]))


@pytest.mark.redundant
def test_a_bidirectional_decoder_classifies_by_its_last_token(tmp_path):
    make_reward_model(tmp_path, "Qwen2", is_causal=False)
    prompts = [[*IDS[2], END], IDS[1]]
    assert_close(engine(tmp_path, **STEP).classify(prompts), class_logits(tmp_path, prompts))


def test_a_cached_prefix_is_not_computed_again_and_changes_no_logit(reward):
    llm, shared = engine(reward), IDS[0][:40]
    llm.classify(shared + IDS[2])
    # The head reads the third at a position that the cache holds, so the hit must end before it.
    prompts = [shared + IDS[1], shared, [*shared[:9], *[END] * 20]]
    llm.classify([*prompts[2], 5])
    results = llm.classify(prompts, details=True)
    assert [result.cached_tokens for result in results] == [40, 39, 8]
    assert_close(np.array([result.logits for result in results]), class_logits(reward, prompts))


@pytest.mark.parametrize("padded", [False, True])
def test_preemption_changes_no_logit(tiny, tmp_path, padded):
    """With padding, the head has read its token before the preemption. The model has an LM head too."""
    head = {"score.weight": np.random.default_rng(0).normal(size=(2, 48)).astype(np.float32)}
    edit_json(with_tensors(tiny, tmp_path, tensors_in(tiny) | head) / "config.json", pad_token_id=END)
    llm = engine(tmp_path, admission_reserve=0, decode_headroom=0)
    streams = [llm.submit(prompt, greedy(20)) for prompt in random_prompts(90, 90, 90, seed=1)]
    while llm.stats().computed_tokens < 280:
        llm.step()
    # The text takes nearly every page that is left, so it loses them after a few chunks, when a stream grows.
    (tokens,) = random_prompts(4 * llm.stats().pages_free - 12)
    prompts = [tokens[:5] + [END] * (len(tokens) - 5) if padded else tokens]
    found = llm.classify(prompts)
    assert llm.stats().preemptions and not any(stream.result().preemptions for stream in streams)
    assert_close(found, class_logits(tmp_path, prompts))


@pytest.mark.redundant
@pytest.mark.parametrize(
    "fields", [{"tensor_parallel_size": 2, "data_parallel_size": 2}, {"deterministic": True}, {"speculation": "ngram"}]
)
def test_other_engines_give_the_same_logits(reward, fields):
    llm = engine(reward, **fields)
    together = llm.classify(IDS)
    assert_close(together, class_logits(reward, IDS))
    if llm.config.deterministic:
        np.testing.assert_array_equal(together, [llm.classify(prompt)[0] for prompt in IDS])


@pytest.mark.parametrize("family", ["Bert", "XLMRoberta", redundant("Roberta"), redundant("MPNet")])
def test_an_encoder_classifies_pairs_with_its_tokenizers_template_and_types(tmp_path, family):
    make_reranker(tmp_path, family, **{"Roberta": {"type_vocab_size": 1}}.get(family, {}))
    llm, prompts = engine(tmp_path, **STEP), [*PAIRS, "A cat", "", IDS[1]]
    assert_close(llm.classify(prompts), class_logits(tmp_path, prompts))
    assert llm.stats().steps < len(prompts)


def test_a_token_type_that_the_model_lacks_fails_that_pair_alone(tmp_path):
    make_reranker(tmp_path, type_vocab_size=1)
    pair, text = engine(tmp_path, **STEP).classify([PAIRS[0], "a"], details=True)
    assert "type_vocab_size is 1" in pair.error
    assert_close(text.logits, class_logits(tmp_path, ["a"])[0])


@pytest.mark.parametrize("side", ["right", "left"])
def test_truncation_is_the_tokenizers_and_is_reported(reranker, tmp_path, caplog, side):
    edit_json(shutil.copytree(reranker, tmp_path, dirs_exist_ok=True) / "tokenizer_config.json", truncation_side=side)
    llm, text = engine(tmp_path, **STEP), "abcdefghijklmnopqrstuvwxyz" * 3
    prompts = [
        text,
        *((text[:a], text[3 : 3 + b]) for a, b in [(2, 70), (70, 2), (12, 14), (14, 12), (13, 13), (8, 9)]),
    ]
    for truncate, limit in [(20, 20), (21, 21), (True, 64), (1000, 64)]:
        with caplog.at_level(logging.WARNING, "mirjax"):
            results = llm.classify(prompts, truncate=truncate, details=True)
        assert_close(np.array([result.logits for result in results]), class_logits(tmp_path, prompts, max_length=limit))
        assert [(result.tokens, result.truncated_tokens) for result in results[:2]] == [
            (limit, 80 - limit),
            (limit, 75 - limit),
        ]
        assert f"cut to {limit} tokens, first of them text 0" in caplog.text


def test_messages_token_ids_and_huge_texts_are_truncated_too(reward):
    llm, huge = engine(reward), "ab" * 2**24
    expected = class_logits(reward, [CHAT, IDS[0][:12], ("a", huge[:99])], max_length=12)
    assert_close(llm.classify([CHAT, IDS[0], ("a", huge)], truncate=12), expected)


def test_a_bad_prompt_gives_a_row_of_nan_and_harms_no_other(reranker, tmp_path):
    tensors = tensors_in(reranker)
    tensors["bert.embeddings.word_embeddings.weight"][299] = np.nan
    llm = engine(with_tensors(reranker, tmp_path, tensors), **STEP)
    bad = [[1, 299], [], [1000], ("a", "\ud800"), CHAT, ("a" * 40, "b" * 40)]
    *failed, good = llm.classify([*bad, PAIRS[0]], details=True)
    assert all(result.error and result.label is None and np.isnan(result.logits).all() for result in failed)
    assert "no chat template" in failed[4].error
    assert failed[5].error_code == ErrorCode.TOO_LONG_FOR_MODEL and "give truncate=True" in failed[5].error
    assert_close(good.logits, class_logits(reranker, PAIRS[:1])[0])


def test_messages_that_the_template_refuses_fail_alone(reward):
    bad, good = engine(reward).classify([[{"role": "judge", "content": "x"}], CHAT], details=True)
    assert "no judges" in bad.error
    assert_close(good.logits, class_logits(reward, [CHAT])[0])


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([("a", "b", "c")], {}, "a pair is two strings"),
        ([("a", None)], {}, "a pair is two strings"),
        (["a", {"text": "a"}], {}, "a prompt is a string, a pair"),
        ("a", {"truncate": 0}, "truncate must be"),
        ("a", {"chat_template_kwargs": "x"}, "chat_template_kwargs must be"),
    ],
)
def test_an_argument_of_the_wrong_form_is_named(reward, prompts, options, message):
    with pytest.raises(mirjax.InvalidArgumentError, match=message):
        engine(reward).classify(prompts, **options)


def test_a_model_with_no_head_says_so_and_names_what_it_can_do(llm, reward, tmp_path):
    with pytest.raises(mirjax.InvalidArgumentError, match=r"no classifier head .* use generate or score or embed"):
        llm.classify("a")
    with pytest.raises(mirjax.InvalidArgumentError, match=r"cannot generate; use embed or classify$"):
        engine(reward).generate("a")
    with pytest.raises(mirjax.InvalidArgumentError, match=r"cannot classify; use generate or score$"):
        engine(make_t5_checkpoint(tmp_path)).classify("a")


@pytest.mark.parametrize("case", ["a bias", "another width", "for tokens"])
def test_a_head_of_another_design_classifies_nothing_and_the_model_still_embeds(reward, reranker, tmp_path, case):
    if case == "for tokens":
        edit_json(
            shutil.copytree(reranker, tmp_path / "m") / "config.json", architectures=["BertForTokenClassification"]
        )
    else:
        other = {"score.bias": np.ones(3, "f")} if case == "a bias" else {"score.weight": np.ones((3, 5), "f")}
        with_tensors(reward, tmp_path / "m", tensors_in(reward) | other)
    llm = engine(tmp_path / "m", **STEP if case == "for tokens" else {})
    with pytest.raises(mirjax.InvalidArgumentError, match=r"no classifier head .* use embed,"):
        llm.classify("a")
    assert_close(llm.embed(IDS[2], pooling="mean")[0], encoder_hidden(tmp_path / "m", IDS[2]).mean(0))


def test_a_classifier_embeds_as_its_base_model_does(reward, reranker):
    assert_close(engine(reward).embed(IDS[2])[0], encoder_hidden(reward, IDS[2])[-1])
    assert_close(engine(reranker, **STEP).embed(IDS[2])[0], encoder_hidden(reranker, IDS[2]).mean(0))


def test_an_adapter_classifies_with_its_own_head_or_else_the_models(reward, tmp_path):
    options = {"num_labels": 2, "ignore_mismatched_sizes": True}
    llm, headed = engine(reward), make_classifier_adapter(tmp_path / "headed", reward, **options)
    make_adapter(tmp_path / "plain", reward)
    llm.add_lora("headed", headed)
    llm.add_lora("plain", tmp_path / "plain")
    llm.add_lora("dict", load_file(headed / "adapter_model.safetensors"), alpha=3)
    prompts = [IDS[0][:30]]
    expected = class_logits(reward, prompts, adapter=headed, **options)
    assert_close(llm.classify(prompts), class_logits(reward, prompts))
    assert_close(llm.classify(prompts, lora="plain"), class_logits(reward, prompts, adapter=tmp_path / "plain"))
    assert_close(llm.classify(prompts, lora="headed"), expected)
    assert_close(llm.classify(prompts, lora="dict"), expected)
    assert llm.classify(prompts, lora="headed", details=True)[0].label == f"LABEL_{expected.argmax()}"
    assert "there is no adapter 'plane'" in llm.classify(prompts, lora="plane", details=True)[0].error


def test_an_adapter_brings_a_head_to_a_model_that_has_none(tiny, tmp_path):
    adapter, prompts = make_classifier_adapter(tmp_path, tiny, num_labels=1), [IDS[2]]
    expected = class_logits(tiny, prompts, adapter=adapter, num_labels=1)
    assert_close(engine(adapter).classify(prompts), expected)
    llm = engine(tiny)
    llm.add_lora("reward", adapter)
    assert llm.classify(prompts[:0], lora="reward").shape == (0, 1)
    with pytest.raises(mirjax.InvalidArgumentError, match="no adapter 'rewards'"):
        llm.classify(prompts, lora="rewards")
    with pytest.raises(mirjax.CheckpointError, match="load_model gives no classifier head"):
        mirjax.load_model(tiny, lora=adapter)


def test_an_encoders_adapter_is_merged_into_its_pooler_too(tmp_path):
    base = make_bert_checkpoint(tmp_path / "base")
    adapter = make_classifier_adapter(tmp_path / "adapter", base, ["query", "dense"])
    assert_close(engine(adapter, **STEP).classify(IDS[1:]), class_logits(base, IDS[1:], adapter=adapter))


def test_the_head_goes_with_the_weights(reward, tmp_path, caplog):
    other, prompts = make_reward_model(tmp_path, seed=1, id2label={0: "reward"}), IDS[2:]
    llm = engine(reward)
    first = llm.weights()
    llm.update_weights(other)
    assert_close(llm.classify(prompts), class_logits(other, prompts))
    llm.update_weights(first)
    assert_close(llm.classify(prompts), class_logits(reward, prompts))
    assert not caplog.text
    del first["score.weight"]
    llm.update_weights(first)
    assert "keeps its own" in caplog.text
    assert_close(llm.classify(prompts), class_logits(reward, prompts))


@pytest.mark.parametrize("format", ["safetensors", redundant("orbax")])
def test_a_converted_folder_keeps_its_head(reranker, tmp_path, format):
    folder = mirjax.convert(reranker, tmp_path, format=format)
    assert_close(engine(folder, **STEP).classify(PAIRS), class_logits(reranker, PAIRS))


def classify_around(llm, prompts, action):
    """Runs the action while the call's prompts are in the queue, as another thread might."""
    run_until = llm._loop.run_until

    def act_first(done):
        llm._loop.run_until = run_until
        action()
        return run_until(done)

    llm._loop.run_until = act_first
    return llm.classify(prompts, details=True)


def test_a_snapshot_holds_a_pair_in_flight_and_needs_the_same_head(reranker, tmp_path):
    llm = engine(reranker, **STEP)
    classify_around(llm, PAIRS[:1], lambda: llm.save(tmp_path))
    (handle,) = mirjax.LLM.restore(tmp_path).handles()
    assert handle.result().error is None
    assert_close(handle.samples[0].readout.total.astype("f"), class_logits(reranker, PAIRS[:1])[0])

    tensors = tensors_in(reranker)
    with pytest.raises(mirjax.SnapshotError, match="another classifier head"):
        mirjax.LLM.restore(tmp_path, weights=tensors | {"classifier.bias": tensors["classifier.bias"] + 1})
    body = {name: tensor for name, tensor in tensors.items() if name.startswith("bert.")}
    assert "no classifier head" in mirjax.LLM.restore(tmp_path, weights=body).handles()[0].result().error


def test_a_call_fails_its_prompts_if_an_update_changes_the_number_of_labels(reward, tmp_path):
    llm, other = engine(reward), make_reward_model(tmp_path, id2label={0: "reward"})
    (result,) = classify_around(llm, IDS[2:], lambda: llm.update_weights(other, in_flight="recompute"))
    assert "number of labels changed to 1" in result.error and result.logits.shape == (3,)


@pytest.mark.slow
@pytest.mark.real_model
def test_ms_marco_minilm_gives_the_cross_encoders_scores():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How many people live in Berlin?"
    passages = ["Berlin has 3,520,031 inhabitants.", "Ünïcödé 文字 🙂 [SEP]", "", "A long text goes on. " * 100]
    pairs = [(query, passage) for passage in passages]
    with mirjax.LLM(name, compilation_cache=False, progress=False, dtype="float32") as llm:
        assert_close(llm.classify(pairs, truncate=True), rerank(name, pairs)[:, None])
