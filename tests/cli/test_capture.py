"""`mirjax capture` streams a corpus's activations into shards."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from mirjax.cli.main import main
from support.engines import SMALL, random_prompts
from support.hook_oracle import assert_close, hooked_pass

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("introspection")]
SITE, PATTERN = "layers.1.resid_post", "layers.0.attn_pattern"
PROMPTS = random_prompts(9, 24, 3, 30, 7, 12)


@pytest.fixture
def capture(tiny, tmp_path):
    rows = [{"token_ids": tokens} for tokens in PROMPTS]
    (tmp_path / "corpus.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = [f"--config.{name}={value}" for name, value in (SMALL | {"max_model_len": 24}).items()]
    files = [f"--input={tmp_path / 'corpus.jsonl'}", f"--output={tmp_path / 'out'}"]
    return lambda *flags: main(["capture", f"--model={tiny}", *config, *files, *flags])


def read(folder):
    records = [json.loads(line) for line in (folder / "index.jsonl").read_text().splitlines()]
    return records, {path.name: load_file(path) for path in sorted(folder.glob("*.safetensors"))}


def assert_stored(tiny, folder):
    records, shards = read(folder)
    assert "30 tokens" in records[3]["error"] and len(shards) > 1
    stored = np.concatenate([shard["prompt_index"] for shard in shards.values()])
    assert stored.tolist() == [index for index, tokens in enumerate(PROMPTS) if index != 3 for _ in tokens]
    for index in (0, 1, 2, 4, 5):
        record, values = records[index], hooked_pass(tiny, PROMPTS[index])[0]
        shard, rows = shards[record["shard"]], slice(record["start"], record["stop"])
        assert shard["token_id"][rows].tolist() == PROMPTS[index]
        assert_close(shard[SITE][rows], values[SITE])
        assert_close(shard[f"{PATTERN}/{index}"], values[PATTERN])
    assert sum(PATTERN in name for shard in shards.values() for name in shard) == 5


def test_shards_hold_each_row_once_also_after_a_run_that_ended_inside_one(tiny, tmp_path, capture, capsys):
    flags, folder = (f"--site={SITE}", f"--site={PATTERN}", "--shard_bytes=5000"), tmp_path / "out"
    assert capture(*flags) == 1
    assert_stored(tiny, folder)
    assert capture(*flags) == 2 and "--resume" in capsys.readouterr().err

    records, _ = read(folder)
    assert records[0]["shard"] == records[1]["shard"]
    (folder / "index.jsonl").write_text((folder / "index.jsonl").read_text().splitlines(keepends=True)[0])
    assert capture(*flags, "--resume") == 1
    assert_stored(tiny, folder)
    assert capture(f"--site={SITE}", "--resume") == 2 and "other settings" in capsys.readouterr().err
    assert capture("--site=layers.9.resid_post", "--overwrite") == 2 and "one of resid_pre" in capsys.readouterr().err
    assert_stored(tiny, folder)


@pytest.mark.redundant
def test_chosen_positions_of_cut_texts_in_sixteen_bits_replace_earlier_shards(tiny, tmp_path, capture):
    assert capture(f"--site={SITE}", "--shard_bytes=1") == 1
    assert capture(f"--site={SITE}", "--position=-1", "--truncate=10", "--save_dtype=bfloat16", "--overwrite") == 0
    records, shards = read(tmp_path / "out")
    (shard,) = shards.values()
    assert [record["truncated_tokens"] for record in records] == [0, 14, 0, 20, 0, 2]
    assert shard["position"].tolist() == [8, 9, 2, 9, 6, 9] and shard[SITE].dtype == "bfloat16"
    wanted = [hooked_pass(tiny, tokens[:10])[0][SITE][-1] for tokens in PROMPTS]
    np.testing.assert_allclose(shard[SITE].astype(np.float32), wanted, rtol=2**-8, atol=1e-4)


def test_a_folder_of_other_files_is_left_alone(tmp_path, capture, capsys):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "notes.txt").write_text("mine")
    assert capture(f"--site={SITE}", "--overwrite") == 2 and "holds notes.txt" in capsys.readouterr().err
