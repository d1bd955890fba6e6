"""The real harness gives with mirjax what it gives with its transformers model."""

import importlib
import json
import random
import runpy
import shutil
import sys

import pytest
from safetensors.numpy import load_file, save_file

import mirjax
from support.adapters import make_adapter
from support.checkpoints import TEMPLATE, edit_json, make_checkpoint
from support.encoder_checkpoints import make_t5_checkpoint
from support.engines import SMALL, engine
from support.harness import ask, ask_transformers, evaluate, evaluate_transformers, quick_harness, write_task

TASKS = ("choose", "read", "write")
GREEDY = {"until": [], "max_gen_toks": 12}
WORDS = ["red", "a", "stone", "río", "owl", "sky", "it", "north"]


@pytest.fixture(scope="module")
def evaluation():
    """It is imported late, so that only the process that runs these tests pays for that."""
    return importlib.import_module("mirjax.evaluation")


@pytest.fixture(scope="module")
def tasks(tiny, tmp_path_factory):
    """Half the targets of `write` are what transformers writes, and a stop string cuts one of its outputs."""
    folder, draw = tmp_path_factory.mktemp("tasks"), random.Random(0)

    def text(words):
        return " ".join(draw.choices(WORDS, k=words))

    rows = [{"q": text(3), "options": draw.sample(WORDS[::2], 3), "gold": draw.randrange(3)} for _ in range(14)]
    prompt = {"doc_to_text": "Q: {{q}}\nA:", "description": "Pick one.\n"}
    choose = {"output_type": "multiple_choice", "doc_to_choice": "options", "doc_to_target": "gold"}
    write_task(folder, "choose", rows[:10], rows[10:], **prompt, **choose)
    # The last takes three windows, each of the model's whole context.
    pages = [{"page": text(words)} for words in (1, 20, 130)]
    write_task(folder, "read", pages, output_type="loglikelihood_rolling", doc_to_text="", doc_to_target="page")

    def write(targets, until):
        rows = [{"q": f"{index} {WORDS[index]}", "a": target} for index, target in enumerate(targets)]
        config = {"doc_to_target": "a", "generation_kwargs": GREEDY | {"until": until}}
        write_task(folder, "write", rows, [{"q": word, "a": word[::-1]} for word in WORDS], **prompt, **config)

    write(["?"] * 6, ["\n\n"])
    _, outputs = evaluate_transformers(tiny, folder, ["write"])["write"]
    stop = next(pair for at in range(3, 12) if (pair := outputs[0][at : at + 2]).isascii())
    write([each.split(stop)[0] for each in outputs[:3]] + ["?"] * 3, ["\n\n", stop])
    return folder


def variant(tiny, folder, file, **values):
    shutil.copytree(tiny, folder, dirs_exist_ok=True)
    edit_json(folder / file, **values)
    return folder


def assert_same_responses(found, wanted):
    assert len(found) == len(wanted) > 0
    for one, other in zip(found, wanted, strict=True):
        assert one == (other if isinstance(other, str) else pytest.approx(other, abs=1e-4, rel=1e-6))


def assert_same(found, wanted):
    for task, (metrics, responses) in wanted.items():
        assert found[task][0] == pytest.approx(metrics, rel=1e-4)
        assert_same_responses(found[task][1], responses)


def assert_answers_as_transformers(model, checkpoint, arguments, requests):
    wanted = ask_transformers(checkpoint, arguments, requests)
    for kind, each in requests.items():
        assert_same_responses(ask(model, kind, each), wanted[kind])
    return wanted


def test_a_model_by_name_gives_the_same_scores_and_samples(evaluation, tiny, tasks):
    wanted = evaluate_transformers(tiny, tasks, TASKS)
    assert 0 < wanted["choose"][0]["acc"] < 1 and wanted["write"][0]["exact_match"] == 0.5
    assert len(set(wanted["write"][1])) == 6
    arguments = {name: str(value) for name, value in (SMALL | {"pretrained": tiny, "max_waiting": 7}).items()}
    assert_same(evaluate("mirjax", tasks, TASKS, model_args=arguments, batch_size="auto", device="cuda:0"), wanted)


def test_chat_templates_give_the_same_even_one_that_refuses_a_system_message(evaluation, tiny, tasks, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE.replace("judge", "system"))
    options, names = {"apply_chat_template": True, "limit": 3}, ["choose", "write"]
    arguments = {"chat_template_args": {"note": "Hi."}}
    model = evaluation.MirjaxLM(tmp_path, **arguments, **SMALL)
    wanted = evaluate_transformers(tmp_path, tasks, names, arguments, **options)
    assert_same(evaluate(model, tasks, names, **options), wanted)
    assert model.tokenizer_name != evaluation.MirjaxLM(model.llm).tokenizer_name


def test_the_harnesss_command_line(evaluation, tiny, llm, tasks, tmp_path, monkeypatch):
    arguments = ",".join(f"{name}={value}" for name, value in (SMALL | {"pretrained": tiny}).items())
    words = ["--model", "mirjax", "--model_args", arguments, "--tasks", "read", "--include_path", str(tasks)]
    monkeypatch.setattr(sys, "argv", ["lm-eval", "run", *words, "--output_path", str(tmp_path)])
    monkeypatch.setattr("lm_eval.__main__.setup_logging", lambda: None)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    with quick_harness():
        runpy.run_module("mirjax.evaluation", run_name="__main__")
    (written,) = tmp_path.rglob("results*.json")
    wanted = evaluate(evaluation.MirjaxLM(llm), tasks, ["read"])["read"][0]["bits_per_byte"]
    assert json.loads(written.read_text())["results"]["read"]["bits_per_byte,none"] == pytest.approx(wanted)


@pytest.mark.parametrize(
    "arguments", [{}, {"max_length": 24, "add_bos_token": False}, {"max_length": 24, "prefix_token_id": 70}], ids=str
)
def test_the_edges_of_tokenizing_and_cutting(evaluation, tiny, llm, arguments):
    long = " ".join(WORDS * 9)
    likeliest = llm.generate("owl", mirjax.SamplingParams(max_tokens=1, temperature=0))[0].text
    pairs = [("", "ab"), ("", "<s>ab"), ("<s>ab", "c"), ("ab \n", "c"), (long, " río"), ("ab", "c" * 24)]
    requests = {
        "loglikelihood": [*pairs, ("owl", likeliest)],
        "loglikelihood_rolling": [("",), ("<s>ab",), *((long[:length],) for length in (22, 23, 24, 60))],
        "generate_until": [
            (long, GREEDY),
            ("<s>ab", {"until": "\n", "max_new_tokens": 5, "do_sample": False, "temperature": 0.8}),
            ("ab", GREEDY | {"max_length": 7}),
            ("ab", GREEDY | {"temperature": 5.0, "top_k": 1, "num_beams": 1}),
        ],
    }
    assert_answers_as_transformers(evaluation.MirjaxLM(llm, **arguments), tiny, arguments, requests)


def test_asking_for_a_start_token_leaves_the_engines_tokenizer_alone(evaluation, tiny, tmp_path):
    folder, arguments = variant(tiny, tmp_path, "tokenizer.json", post_processor=None), {"add_bos_token": True}
    llm, requests = engine(folder), {"loglikelihood": [("ab", "c")], "generate_until": [("ab", GREEDY)]}
    assert_answers_as_transformers(evaluation.MirjaxLM(llm, **arguments), folder, arguments, requests)
    assert len(llm.tokenizer.encode("ab")) == 2


def test_the_checkpoints_penalty_and_the_end_of_thinking(evaluation, tiny, tmp_path):
    llm = engine(folder := variant(tiny, tmp_path, "generation_config.json", repetition_penalty=0.5))
    (whole,) = llm.generate("the owl", mirjax.SamplingParams(max_tokens=12, temperature=0, repetition_penalty=0.5))
    token = next(each for each in whole.token_ids if llm.tokenizer.decode(each).isalpha())
    for arguments in ({}, {"think_end_token": token}, {"think_end_token": llm.tokenizer.decode(token)}):
        model, requests = evaluation.MirjaxLM(llm, **arguments), {"generate_until": [("the owl", GREEDY)]}
        wanted = assert_answers_as_transformers(model, folder, arguments, requests)
        assert (wanted["generate_until"] == [whole.text]) == (not arguments)


def test_the_checkpoints_bans_hold_and_its_beam_search_is_refused_unless_the_task_turns_it_off(
    evaluation, tiny, llm, tmp_path
):
    (free,) = llm.generate("the owl", mirjax.SamplingParams(max_tokens=4, temperature=0))
    folder = variant(tiny, tmp_path, "generation_config.json", suppress_tokens=free.token_ids, num_beams=2)
    model = evaluation.MirjaxLM(engine(folder))
    assert_answers_as_transformers(model, folder, {}, {"generate_until": [("the owl", GREEDY | {"num_beams": 1})]})
    with pytest.raises(mirjax.CheckpointError, match="num_beams=2"):
        ask(model, "generate_until", [("the owl", GREEDY)])


def test_samples_follow_the_harnesss_seed_and_leave_the_engines_alone(evaluation, tiny):
    used, fresh, hot = engine(tiny, seed=1), engine(tiny, seed=1), mirjax.SamplingParams(max_tokens=8)
    model, rounds = evaluation.MirjaxLM(used), []
    for seed in (0, 0, 1):
        random.seed(seed)
        rounds.append(ask(model, "generate_until", [("ab", GREEDY | {"do_sample": True, "temperature": 1})] * 4))
    assert rounds[0] == rounds[1] and len({*rounds[0], *rounds[2]}) == 8
    ask(model, "loglikelihood", [("ab", "c")])
    assert used.generate("ab", hot)[0].token_ids == fresh.generate("ab", hot)[0].token_ids


def test_shots_and_questions_are_each_computed_once(evaluation, llm):
    shots = "x" * 100
    ask(evaluation.MirjaxLM(llm), "loglikelihood", [(shots + q * 10, c * 3) for c in "abc" for q in "12345"])
    assert llm.stats().computed_tokens == 101 + 5 * 9 + 15 * 3


def test_a_live_engine_gives_new_scores_with_new_weights_whatever_is_cached(evaluation, tiny, llm, tasks, tmp_path):
    from lm_eval.api.model import CachingLM

    trained, config, model = make_checkpoint(tmp_path / "trained", seed=1), llm.config, evaluation.MirjaxLM(llm)
    options = {"limit": 2, "use_cache": str(tmp_path / "responses")}
    before, computed = evaluate(model, tasks, TASKS, **options), llm.stats().computed_tokens
    assert evaluate(model, tasks, TASKS, **options) == before and llm.stats().computed_tokens == computed
    llm.update_weights(trained)
    after = evaluate(model, tasks, TASKS, **options)
    assert_same(after, evaluate_transformers(trained, tasks, TASKS, limit=2))
    assert all(after[task][1] != before[task][1] for task in TASKS)

    held = CachingLM(model, str(tmp_path / "held.db"))
    one = ask(held, "loglikelihood", [("ab", "c")])
    llm.update_weights(tiny)
    assert one != ask(held, "loglikelihood", [("ab", "c")])
    assert llm.config == config

    foreign = CachingLM(model, str(tmp_path / "foreign.db"))
    foreign.dbdict["a request"] = "its response"
    with pytest.raises(mirjax.InvalidArgumentError, match="name another file"):
        ask(foreign, "loglikelihood", [("ab", "c")])
    assert list(foreign.dbdict) == ["a request"]


def test_a_request_that_fails_raises(evaluation, tiny, llm, monkeypatch):
    model = evaluation.MirjaxLM(tiny, **SMALL | {"enable_chunked_prefill": False})
    for kind, rest in {"loglikelihood": ["c"], "loglikelihood_rolling": [], "generate_until": [GREEDY]}.items():
        with pytest.raises(evaluation.EvaluationError, match=r"1 of 2 requests failed.*max_num_batched_tokens"):
            ask(model, kind, [("ab", *rest), ("a" * 40, *rest)])
    for continuation in ("", "c" * 257):
        with pytest.raises(evaluation.EvaluationError, match=f"has {len(continuation)} tokens"):
            ask(model, "loglikelihood", [("ab", continuation)])
    for name, value in {"max_gen_toks": 256, "num_beams": 4, "do_sample": True, "typical_p": 0.5}.items():
        with pytest.raises(mirjax.InvalidArgumentError, match=name):
            ask(model, "generate_until", [("ab", GREEDY | {name: value})])
    for name, value in {"num_pages": 8, "max_length": 257, "enable_thinking": True}.items():
        with pytest.raises(mirjax.InvalidArgumentError, match=name):
            evaluation.MirjaxLM(llm, **{name: value})

    score = llm.score
    monkeypatch.setattr(llm, "score", lambda *pairs, **how: llm.update_weights(tiny) or score(*pairs, **how))
    with pytest.raises(evaluation.EvaluationError, match="weights changed"):
        ask(evaluation.MirjaxLM(llm), "loglikelihood", [("ab", "c")])


REQUESTS = {
    "loglikelihood": [("the owl", " is red"), ("", "ab")],
    "loglikelihood_rolling": [(" ".join(WORDS),)],
    "generate_until": [("the owl", GREEDY)],
}


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    """Their rank is above the engine's default."""
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(2)]
    for seed, folder in enumerate(folders):
        make_adapter(folder, tiny, seed=seed, r=20, lora_alpha=30)
    return folders


@pytest.mark.slow
def test_an_adapter_answers_as_with_peft(evaluation, tiny, adapters):
    arguments = ",".join(f"{name}={value}" for name, value in (SMALL | {"pretrained": tiny, "max_length": 16}).items())
    model = evaluation.MirjaxLM.create_from_arg_string(f"{arguments},lora={adapters[0]}")
    wanted = assert_answers_as_transformers(model, tiny, {"peft": str(adapters[0]), "max_length": 16}, REQUESTS)
    base = ask_transformers(tiny, {"max_length": 16}, REQUESTS)
    assert all(base[kind] != wanted[kind] for kind in REQUESTS)


@pytest.mark.slow
def test_a_live_engines_adapter_counts_by_its_contents(evaluation, tiny, adapters, tmp_path, monkeypatch):
    from lm_eval.api.model import CachingLM

    llm, pairs = engine(tiny, max_loras=1, max_lora_rank=20), REQUESTS["loglikelihood"]
    with pytest.raises(mirjax.InvalidArgumentError, match="no adapter 'policy'; call its add_lora"):
        evaluation.MirjaxLM(llm, lora="policy")
    with pytest.raises(mirjax.InvalidArgumentError, match="give the adapter as lora"):
        evaluation.MirjaxLM(tiny, peft=adapters[0])
    llm.add_lora("policy", adapters[0])
    model, file = evaluation.MirjaxLM(llm, lora="policy"), str(tmp_path / "responses.db")
    base, cached = ask(CachingLM(evaluation.MirjaxLM(llm), file), "loglikelihood", pairs), CachingLM(model, file)
    first, info, computed = ask(cached, "loglikelihood", pairs), model.get_model_info(), llm.stats().computed_tokens
    assert ask(cached, "loglikelihood", pairs) == first != base and llm.stats().computed_tokens == computed
    assert (info["lora"], info["lora_fingerprint"]) == ("policy", llm.loras["policy"])

    llm.add_lora("policy", adapters[1])
    assert_answers_as_transformers(cached, tiny, {"peft": str(adapters[1])}, {"loglikelihood": pairs})
    assert model.get_model_info()["lora_fingerprint"] != info["lora_fingerprint"]
    with pytest.raises(mirjax.InvalidArgumentError, match="a task cannot pick an adapter"):
        ask(model, "generate_until", [("ab", GREEDY | {"lora": "policy"})])

    def score_after_a_swap(*pairs, score=llm.score, **how):
        llm.add_lora("policy", adapters[0])
        scores = score(*pairs, **how)
        llm.add_lora("policy", adapters[1])
        return scores

    monkeypatch.setattr(llm, "score", score_after_a_swap)
    with pytest.raises(evaluation.EvaluationError, match="replaced while requests ran"):
        ask(model, "loglikelihood", pairs)
    llm.remove_lora("policy")
    with pytest.raises(evaluation.EvaluationError, match="was removed"):
        ask(cached, "loglikelihood", pairs)


@pytest.mark.xdist_group("t5")
@pytest.mark.redundant
def test_an_encoder_decoder(evaluation, tmp_path):
    """The harness ties the head to the embeddings even where a checkpoint has its own, so here they are equal."""
    sizes = {"num_pages": 12, "encoder_pages": 32, "max_num_seqs": 2, "decode_headroom": 0, "admission_reserve": 0}
    folder, arguments = make_t5_checkpoint(tmp_path, gated=True, pad_token_id=256), {"max_length": 16}
    tensors = load_file(file := folder / "model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["shared.weight"]}, file, {"format": "pt"})
    model = evaluation.MirjaxLM(folder, **arguments, **SMALL | sizes | {"max_model_len": 64})
    requests = {
        "loglikelihood": [("ab ", "cd"), ("", "cd"), (" ".join(WORDS), "c" * 16)],
        "loglikelihood_rolling": [(" ".join(WORDS),)],
        "generate_until": [(" ".join(WORDS), GREEDY | {"max_length": 9})],
    }
    assert_answers_as_transformers(model, folder, arguments, requests)
