"""A checkpoint's generation config, against what transformers' `generate` does with the same folder."""

import dataclasses
import math
import shutil

import pytest
import transformers
from absl import flags

import mirjax
from mirjax import SamplingParams
from mirjax.cli import sampling_flags
from mirjax.frontend import Frontend
from mirjax.types.errors import ErrorCode
from support.checkpoints import END, SIZES, START, edit_json
from support.encoder_checkpoints import T5_SIZES, make_t5_checkpoint
from support.engines import engine, greedy, random_prompts, tokens_of
from support.generation import generated

LLAMA = SIZES | {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
T5 = T5_SIZES | {"architectures": ["T5ForConditionalGeneration"], "model_type": "t5"}
PROMPTS = [[START], [3, 4, 5, 3, 4, 6, 3], *random_prompts(5, 40)]
# The model then writes with few tokens, and so often meets a sequence that is banned.
FEW_TOKENS = [[[token], 9.0] for token in (3, 4, 5, 6, 7, 8)]
BANS = {
    "sequence_bias": [*FEW_TOKENS, [[3, 4], 3.0], [[5, 5], -2.0]],
    "bad_words_ids": [[7], [4, 3], [6, 5, 4]],
    "begin_suppress_tokens": [3, 4],
    "no_repeat_ngram_size": 3,
    "repetition_penalty": 1.1,
    "forced_bos_token_id": 9,
    "forced_eos_token_id": END,
    "max_new_tokens": 24,
}


def with_settings(checkpoint, tmp_path, **settings):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    edit_json(folder / "generation_config.json", **settings)
    return folder


def read(generation, params=None, ids=(1, 2), config=LLAMA, folder=None):
    frontend = Frontend(folder, generation, config)
    return frontend.read(mirjax.Prompt(token_ids=ids), params or frontend.default_params)


def defaults(generation, config=LLAMA):
    return Frontend(None, generation, config).default_params


def test_every_field_of_transformers_is_honoured_harmless_or_refused():
    from mirjax.frontend.generation_config import HARMLESS, HONOURED, UNSUPPORTED

    known = sorted([*HONOURED, *HARMLESS, *UNSUPPORTED])
    fields = vars(transformers.GenerationConfig()).keys() - {"_commit_hash"}
    assert not fields - set(known) and len(set(known)) == len(known)


def test_suppressed_tokens_stay_banned_under_a_calls_params_and_no_do_sample_is_greedy(tiny, tmp_path):
    free = generated(tiny, PROMPTS, max_new_tokens=8)
    banned = sorted({tokens[index] for tokens in free for index in (0, 3)})
    llm = engine(folder := with_settings(tiny, tmp_path, suppress_tokens=banned, max_new_tokens=8, temperature=0.9))
    expected = generated(folder, PROMPTS)
    assert tokens_of(llm.generate(PROMPTS)) == expected != free
    assert tokens_of(llm.generate(PROMPTS, SamplingParams(max_tokens=8, temperature=0))) == expected
    assert tokens_of(llm.generate(PROMPTS, greedy(logit_bias=dict.fromkeys(banned, 0)))) == free


@pytest.mark.parametrize(
    "fields",
    [
        {},
        pytest.param({"num_pages": 16, "decode_headroom": 0, "admission_reserve": 0}, marks=pytest.mark.redundant),
        pytest.param({"speculation": "ngram"}, marks=pytest.mark.redundant),
        pytest.param({"speculation": "itself"}, marks=pytest.mark.redundant),
        pytest.param({"deterministic": True}, marks=pytest.mark.redundant),
        pytest.param({"data_parallel_size": 2}, marks=pytest.mark.redundant),
    ],
    ids=str,
)
def test_every_ban_together_gives_the_tokens_of_transformers(tiny, tmp_path, fields):
    folder = with_settings(tiny, tmp_path, **BANS)
    llm = engine(folder, **{name: str(tiny) if value == "itself" else value for name, value in fields.items()})
    completions = llm.generate(PROMPTS)
    assert tokens_of(completions) == generated(folder, PROMPTS)
    assert any(completion.preemptions for completion in completions) == ("num_pages" in fields)
    assert (llm.stats().drafts > 0) == ("speculation" in fields)


@pytest.mark.redundant
def test_bans_go_on_after_a_snapshot_and_after_the_caches_are_lost(tiny, tmp_path):
    llm = engine(folder := with_settings(tiny, tmp_path, **BANS))
    handles = [llm.submit(prompt) for prompt in PROMPTS]
    for _ in range(4):
        llm.step()
    llm.save(tmp_path / "snapshot")
    llm.sleep("recompute")
    llm.wake()
    restored = mirjax.LLM.restore(tmp_path / "snapshot", compilation_cache=False, progress=False)
    expected = generated(folder, PROMPTS)
    for resumed in (handles, restored.handles()):
        assert [handle.result().token_ids for handle in resumed] == expected


@pytest.mark.filterwarnings("ignore:Unfeasible length")
@pytest.mark.parametrize(
    "settings",
    [
        {"max_length": 44},
        {"min_length": 9, "max_new_tokens": 12, "max_length": 3, "sequence_bias": [[[END], 99.0]]},
        {"min_new_tokens": 5, "min_length": 50, "max_length": 43, "sequence_bias": [[[END], 99.0]]},
        {"min_new_tokens": 9, "max_new_tokens": 20, "stop_strings": ["$", "%&"], "sequence_bias": FEW_TOKENS},
        {"eos_token_id": [4, 5], "max_new_tokens": 20, "sequence_bias": [[[END], 99.0], [[END, END, 5], 200.0]]},
        {"encoder_no_repeat_ngram_size": 2, "max_new_tokens": 12, "sequence_bias": FEW_TOKENS},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_outputs_end_where_those_of_transformers_do(tiny, tmp_path, settings):
    llm = engine(folder := with_settings(tiny, tmp_path, **settings))
    assert tokens_of(llm.generate(PROMPTS)) == generated(folder, PROMPTS)
    found = llm.generate(PROMPTS, SamplingParams(max_tokens=7, temperature=0))
    assert tokens_of(found) == generated(folder, PROMPTS, max_new_tokens=7)


@pytest.mark.redundant
def test_only_a_request_with_bans_on_sequences_compiles_them_and_warmup_can(tiny):
    llm, params = engine(tiny, max_num_seqs=1), greedy(no_repeat_ngram_size=2)
    llm.warmup()
    plain = llm.stats().compilations
    llm.warmup(params)
    warmed = llm.stats().compilations
    llm.generate(PROMPTS, params)
    assert plain < warmed == llm.stats().compilations


def test_config_json_stands_in_only_for_a_missing_file(tiny, tmp_path):
    folder = with_settings(tiny, tmp_path, max_new_tokens=6)
    edit_json(folder / "config.json", sequence_bias=FEW_TOKENS, no_repeat_ngram_size=2, max_length=50, top_k=3)
    edit_json(folder / "generation_config.json", "_from_model_config")
    beside = generated(folder, PROMPTS)
    assert tokens_of(engine(folder).generate(PROMPTS)) == beside
    (folder / "generation_config.json").unlink()
    assert tokens_of(engine(folder).generate(PROMPTS)) == generated(folder, PROMPTS) != beside


@pytest.mark.redundant
def test_an_encoder_decoder_gives_the_tokens_of_transformers(tmp_path):
    settings = BANS | {"max_new_tokens": None, "max_length": 14, "encoder_no_repeat_ngram_size": 2}
    folder = with_settings(make_t5_checkpoint(tmp_path / "t5"), tmp_path, **settings, decoder_start_token_id=4)
    assert tokens_of(engine(folder).generate(PROMPTS)) == generated(folder, PROMPTS)


@pytest.mark.parametrize(
    ("generation", "start"),
    [({"decoder_start_token_id": 4, "bos_token_id": 5}, 4), ({"bos_token_id": 5}, 5), ({}, START)],
)
def test_an_encoder_decoder_starts_with_the_generation_configs_token_which_counts_as_its_prompt(generation, start):
    source = read(generation, SamplingParams(max_tokens=None, max_length=5), config=T5)
    assert (source.decoder_ids, source.params.max_tokens) == ([start], 4)


def test_bans_and_lengths_are_fields_of_the_default_params_and_top_k_is_not_50():
    generation = {"do_sample": True, "num_return_sequences": 2, "min_new_tokens": 300, "no_repeat_ngram_size": 3}
    generation |= {"suppress_tokens": [5, 999], "bad_words_ids": [[6], [END], [7, 8]]}
    bans = {"logit_bias": {5: -math.inf, 6: -math.inf}, "sequence_bias": {(7, 8): -math.inf}, "no_repeat_ngram_size": 3}
    assert defaults(generation) == SamplingParams(n=2, min_tokens=300, min_length=0, max_tokens=300, **bans)
    assert defaults({"top_k": 3, "min_p": 7, "temperature": -1}) == SamplingParams(temperature=0, top_k=3)
    assert defaults({"do_sample": True, "top_p": 0}) == SamplingParams(top_k=1)


def test_a_nested_config_fills_in_what_the_outer_one_leaves_out():
    config = LLAMA | {"min_length": 4, "force_bos_token_to_be_generated": True}
    config |= {"generator": {"min_length": 9, "no_repeat_ngram_size": 2}}
    theirs, ours = transformers.GenerationConfig.from_model_config(dict(config)), defaults({}, config)
    assert (ours.min_length, ours.no_repeat_ngram_size) == (theirs.min_length, theirs.no_repeat_ngram_size) == (4, 2)
    assert ours.forced_bos_token_id == (theirs.forced_bos_token_id,) == (START,)


def test_a_call_can_turn_off_each_ban_and_stop(tiny):
    generation = BANS | {"min_new_tokens": 4, "stop_strings": "x", "encoder_no_repeat_ngram_size": 2}
    off = dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length"), 0)
    off |= dict.fromkeys(("begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"), ())
    params = read(generation, SamplingParams(**off, ignore_eos=True, sequence_bias={(4, 3): 0}), folder=tiny).params
    assert {name: getattr(params, name) for name in off} == off and not params.stop
    assert dict(params.sequence_bias) == {(3, 4): 3, (5, 5): -2, (4, 3): 0, (6, 5, 4): -math.inf}
    assert read(generation, SamplingParams(stop="y"), folder=tiny).params.stop == ("x", "y")


def test_the_tokenizers_end_token_counts_where_the_prompt_holds_it_or_no_other_is_named(tiny):
    assert read({"eos_token_id": 7}, folder=tiny).request.stop_tokens == (7,)
    assert read({"eos_token_id": 7}, ids=[1, END, 2], folder=tiny).request.stop_tokens == (7, END)
    assert read({"top_k": 1}, config=LLAMA | {"eos_token_id": 8}, folder=tiny).request.stop_tokens == (8,)
    assert read({}, config=LLAMA | {"eos_token_id": None}, folder=tiny).request.stop_tokens == (END,)


def test_max_time_is_the_timeout_of_a_prompt_that_has_none():
    frontend = Frontend(None, {"max_time": 1.5}, LLAMA)
    prompts = [mirjax.Prompt(token_ids=[1], timeout_s=seconds) for seconds in (None, 9)]
    assert [frontend.read(prompt, greedy()).prompt.timeout_s for prompt in prompts] == [1.5, 9]


@pytest.mark.parametrize(
    "generation",
    [
        {"num_beams": 4},
        {"penalty_alpha": 0.6},
        *({key: 0.5, "do_sample": True} for key in ("typical_p", "epsilon_cutoff", "eta_cutoff", "top_h")),
        {"guidance_scale": 2},
        {"encoder_repetition_penalty": 1.2},
        {"exponential_decay_length_penalty": [3, 1.1]},
        {"watermarking_config": {}},
        {"token_healing": True},
        {"dola_layers": "low"},
        {"force_words_ids": [[1]]},
    ],
    ids=lambda generation: next(iter(generation)),
)
def test_what_cannot_be_honoured_is_refused_by_name_but_not_for_a_call_with_params(generation):
    with pytest.raises(mirjax.CheckpointError, match=f"sets {next(iter(generation))}=.*give your own SamplingParams"):
        read(generation)
    assert read(generation, greedy()).refusal is None


def test_settings_that_transformers_does_not_act_on_are_not_refused():
    usual = transformers.GenerationConfig._get_default_generation_params()
    idle = {"typical_p": 0.5, "top_h": 0.5, "length_penalty": 2.0, "cache_implementation": "hybrid", "chat_format": "a"}
    expected = SamplingParams(temperature=0, top_k=50, max_tokens=None, max_length=20)
    assert defaults(usual | idle) == defaults({}, LLAMA | usual) == expected


@pytest.mark.parametrize(
    "generation",
    [
        {"suppress_tokens": "abc"},
        {"bad_words_ids": [1, 2]},
        {"bad_words_ids": [[999]]},
        {"sequence_bias": [[[1], "much"]]},
        {"forced_eos_token_id": 3, "suppress_tokens": [3]},
        {"min_new_tokens": -1},
        {"max_new_tokens": 0},
        {"max_time": "soon"},
        {"do_sample": "false"},
    ],
    ids=str,
)
def test_a_damaged_value_is_named(generation):
    with pytest.raises(mirjax.CheckpointError, match=f"^in generation_config.json, {next(iter(generation))} "):
        read(generation)


@pytest.mark.parametrize(
    ("fields", "length", "reason"),
    [
        ({"max_tokens": None, "max_length": 5}, 5, "max_length is 5"),
        ({"sequence_bias": {(1, 300): 1}}, 1, "sequence_bias has the token id 300"),
        ({"forced_eos_token_id": 300}, 1, "forced_eos_token_id has the token id 300"),
        ({"sequence_bias": {(1,) * 8193: 1}}, 1, "the limit is 8192"),
        ({"encoder_no_repeat_ngram_size": 2, "begin_suppress_tokens": 1}, 8192, "reads at most 8191"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_that_cannot_run_is_refused_alone(fields, length, reason):
    config = T5 if "encoder_no_repeat_ngram_size" in fields else LLAMA
    refusal = read({}, SamplingParams(**fields), [1] * length, config).refusal
    assert refusal.code is ErrorCode.INVALID_PARAMS and reason in refusal.message


def from_flags(generation, *arguments):
    values = flags.FlagValues()
    sampling_flags.define_sampling(values)
    values(["mirjax", *arguments])
    return sampling_flags.sampling_for(values, Frontend(None, generation, LLAMA))


def test_flags_override_the_checkpoint_and_a_temperature_runs_one_that_asks_for_beams():
    generation = {"min_new_tokens": 5, "no_repeat_ngram_size": 3, "top_k": 4}
    expected = dataclasses.replace(defaults(generation), max_tokens=2, min_tokens=2, no_repeat_ngram_size=0)
    assert from_flags(generation, "--max_tokens=2", "--no_repeat_ngram_size=0") == expected
    assert from_flags({"num_beams": 4}, "--temperature=0") == SamplingParams(temperature=0)
    with pytest.raises(mirjax.CheckpointError, match=r"num_beams=4.*--temperature"):
        from_flags({"num_beams": 4}, "--max_tokens=2")
