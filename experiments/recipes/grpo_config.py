"""The settings of `grpo.py`. Change one on the command line, as in `--config.lora.rank=16`."""

from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return ConfigDict(
        {
            "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
            # Of the frozen base, in the trainer and the engine. The adapter is always float32.
            "dtype": "float32",
            # Seeds the adapter, the choice of training problems and the sampling, but not the held-out problems.
            "seed": 0,
            "lora": {"rank": 8, "alpha": 16.0, "targets": "all-linear"},
            # A step samples a group of answers to each of `prompts` problems.
            "steps": 12,
            "prompts": 8,
            "group_size": 8,
            "max_tokens": 4,
            "temperature": 1.0,
            # It then makes one pass over them, in minibatches of this many groups.
            "groups_per_update": 2,
            "learning_rate": 3e-4,
            "max_grad_norm": 1.0,
            "clip": 0.2,
            # The trainer repeats the engine bit for bit, so a step's first importance ratios are exactly 1.
            "deterministic": False,
            "held_out_pairs": 100,
            "evaluate_every": 3,
            # Fields of `EngineConfig`. By default the KV cache would take memory that the trainer needs.
            "engine": {
                "max_model_len": 64,
                "max_num_seqs": 64,
                "max_num_batched_tokens": 128,
                "cache_bytes": 256 << 20,
            },
            "export_merged": True,
        }
    )
