"""`--resume` goes on only while all that decided the stored rows is unchanged."""

import json
import shutil
from pathlib import Path

import pytest

from mirjax.cli.main import main
from mirjax.tools.batch import Generation, Output, Row
from mirjax.tools.batch.rows import Rows
from mirjax.types.errors import InvalidArgumentError
from support.checkpoints import edit_json
from support.engines import SMALL, engine, greedy
from support.fixed_checkpoint import make_fixed_checkpoint

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cli.test_commands")]
# The first release wrote these. They are never to be rewritten; a new format adds others.
FORMAT_1 = Path(__file__).parents[1] / "tools" / "batch" / "format_1"
FORMAT_2 = FORMAT_1.with_name("format_2")
SAMPLED = ["--max_tokens=6", "--config.seed=3", "--stop=qq", "--logit_bias={7: -1}", f"--input={FORMAT_1}/rows.jsonl"]
SCHEMA = '--json_schema={"type":"object","properties":{"a":{"type":"integer"}}}'


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    return make_fixed_checkpoint(tmp_path_factory.mktemp("fixed") / "model")


def run(command, model, output, *flags):
    small = (f"--config.{name}={value}" for name, value in SMALL.items())
    return main([command, f"--model={model}", f"--output={output}", "--resume", *small, *flags])


def records_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def written(fixed, tmp_path_factory):
    """The first line of a run's output."""
    output = tmp_path_factory.mktemp("written") / "out.jsonl"
    assert run("generate", fixed, output, *SAMPLED) == 1
    return output.read_bytes().splitlines(keepends=True)[0]


def swap_two_tokens(model):
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["H"], vocab["i"] = vocab["i"], vocab["H"]
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))


def add_a_named_template(model):
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates" / "tool_use.jinja").write_text("Tools")


CHANGES = {
    "tokenizer": swap_two_tokens,
    "end token": lambda model: edit_json(model / "generation_config.json", eos_token_id=5),
    "the tokenizer's end token": lambda model: edit_json(model / "tokenizer_config.json", eos_token="H"),
    "generation config": lambda model: edit_json(model / "generation_config.json", suppress_tokens=[9]),
    "chat template": lambda model: (model / "chat_template.jinja").write_text("{{ messages[0].content }}"),
    "named template": add_a_named_template,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_checkpoint_is_refused(fixed, written, tmp_path, capsys, change):
    model, output = shutil.copytree(fixed, tmp_path / "model"), tmp_path / "out.jsonl"
    output.write_bytes(written)
    CHANGES[change](model)
    assert run("generate", model, output, *SAMPLED) == 2
    assert "made with other settings" in capsys.readouterr().err and output.read_bytes() == written


def test_a_checkpoint_that_was_moved_and_saved_again_resumes(fixed, written, tmp_path):
    model, output = shutil.copytree(fixed, tmp_path / "moved", copy_function=shutil.copy), tmp_path / "out.jsonl"
    output.write_bytes(written)
    edit_json(model / "config.json", transformers_version="9.0")
    (model / "README.md").write_text("Notes")
    assert run("generate", model, output, *SAMPLED) == 1
    assert output.read_bytes().startswith(written) and len(records_in(output)) == 6


def test_the_code_of_a_logits_processor_and_the_bytes_of_an_image_count(fixed, tmp_path):
    def digest(bias, picture):
        def processor(logits, context):
            return logits + bias

        (tmp_path / "a.png").write_bytes(picture)
        with engine(fixed, logits_processor=processor) as llm:
            return Generation(llm, greedy(), [str(tmp_path / "a.png")]).settings_digest()

    first, *others, again = digest(1, b"a"), digest(2, b"a"), digest(1, b"b"), digest(1, b"a")
    assert first == again and first not in others


@pytest.mark.parametrize("in_message", [False, True])
def test_a_row_whose_image_has_changed_is_refused(tmp_path, in_message):
    image = tmp_path / "a.png"
    message = {"role": "user", "content": [{"type": "image", "image": str(image)}]}
    row = Row(0, 1, None, {"messages": [message]} if in_message else {"images": [str(image)]}, "h")

    def resume(picture):
        image.write_bytes(picture)
        with Output(str(tmp_path / "out.jsonl"), resume=True) as output:
            for left in output.begin(Rows("rows", iter([row]), False), "h"):
                output.put(left, [{"prompt_index": 0, "error": None}])

    resume(b"a")
    resume(b"a")
    with pytest.raises(InvalidArgumentError, match="or its images"):
        resume(b"b")


@pytest.mark.parametrize(
    ("command", "flags", "result"),
    [
        ("generate", SAMPLED, "token_ids"),
        pytest.param("chat", [*SAMPLED, "--system=Be brief"], "token_ids", marks=pytest.mark.redundant),
        ("score", [f"--input={FORMAT_1}/rows.csv"], "total"),
        ("embed", [f"--input={FORMAT_1}/rows.csv", "--pooling=mean"], "embedding"),
    ],
)
def test_output_in_format_1_resumes_to_the_results_of_an_unbroken_run(fixed, tmp_path, command, flags, result):
    """The checkpoint has no `do_sample`, which then meant sampling, so the rest must be sampled too."""
    old, output = FORMAT_1 / f"{command}.jsonl", tmp_path / "out.jsonl"
    first, second, *_ = old.read_bytes().splitlines(keepends=True)
    output.write_bytes(first + second[:50])
    assert run(command, fixed, output, *flags, "--config.seed=4") == 2
    for _ in range(2):
        assert run(command, fixed, output, *flags) == (result == "token_ids")
    assert output.read_bytes().startswith(first)
    for resumed, unbroken in zip(records_in(output), records_in(old), strict=True):
        assert resumed[result] == pytest.approx(unbroken[result], abs=1e-4)
    assert records_in(output)[-1]["batch_format"] == 2


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("generate", SAMPLED),
        ("score", [f"--input={FORMAT_1}/rows.csv"]),
        ("embed", [f"--input={FORMAT_1}/rows.csv", "--pooling=mean"]),
    ],
)
def test_output_in_format_2_from_before_adapters_resumes_with_all_its_fields(fixed, tmp_path, command, flags):
    old, output = FORMAT_2 / f"{command}.jsonl", tmp_path / "out.jsonl"
    output.write_bytes(old.read_bytes().splitlines(keepends=True)[0])
    assert run(command, fixed, output, *flags) == (command == "generate")
    for resumed, unbroken in zip(records_in(output), records_in(old), strict=True):
        kept = [name for name in resumed if name not in ("stop_reason", "cumulative_logprob", "message")]
        assert kept == list(unbroken) and resumed.get("token_ids") == unbroken.get("token_ids")


def test_output_in_format_1_with_a_schema_is_accepted(fixed, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text((FORMAT_1 / "rows.jsonl").read_text().splitlines()[0])
    output = shutil.copy(FORMAT_1 / "schema.jsonl", tmp_path)
    assert run("generate", fixed, output, *SAMPLED, SCHEMA, f"--input={rows}") == 0


def resume_after_one_row(model, output):
    output.write_bytes((FORMAT_1 / "generate.jsonl").read_bytes().splitlines(keepends=True)[0])
    assert run("generate", model, output, *SAMPLED) == 1
    return [record["token_ids"] for record in records_in(output)]


def test_output_in_format_1_resumes_without_the_generation_keys_that_it_passed_over(fixed, tmp_path):
    model = shutil.copytree(fixed, tmp_path / "model")
    unbroken = [record["token_ids"] for record in records_in(FORMAT_1 / "generate.jsonl")]
    bans = {"suppress_tokens": list(range(200)), "bad_words_ids": [unbroken[1][:2]], "forced_bos_token_id": 5}
    stops = {"stop_strings": list(map(chr, range(32, 127))), "max_time": 0, "min_new_tokens": 5}
    edit_json(model / "generation_config.json", num_beams=4, **bans, **stops)
    assert resume_after_one_row(model, tmp_path / "out.jsonl") == unbroken


def test_output_in_format_1_still_ends_at_the_end_token_of_config_json(fixed, tmp_path):
    model = shutil.copytree(fixed, tmp_path / "model")
    second = records_in(FORMAT_1 / "generate.jsonl")[1]["token_ids"]
    edit_json(model / "config.json", eos_token_id=second[1])
    assert resume_after_one_row(model, tmp_path / "out.jsonl")[1] == second[:2]


@pytest.mark.parametrize("flags", [[], ["--config.max_model_len=256"]])
def test_output_in_format_1_is_accepted_where_a_rope_factor_now_stretches_the_context(fixed, tmp_path, flags):
    model, output = shutil.copytree(fixed, tmp_path / "model"), shutil.copy(FORMAT_1 / "yarn.jsonl", tmp_path)
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    edit_json(model / "config.json", rope_scaling=yarn)
    (rows := tmp_path / "rows.csv").write_text("prompt\nHi\n")
    assert run("generate", model, output, f"--input={rows}", "--max_tokens=2", *flags) == 0


def test_output_in_format_1_is_accepted_with_a_bad_byte_in_an_unused_column(fixed, tmp_path):
    output = shutil.copy(FORMAT_1 / "latin_1.jsonl", tmp_path)
    (rows := tmp_path / "rows.csv").write_bytes(b"prompt,author\nHi,Jos\xe9\n")
    assert run("generate", fixed, output, f"--input={rows}", "--max_tokens=2") == 0
