"""How many tokens should a lookup draft? Measured on the engine, on edits whose output copies most of the prompt."""

_CODE = """def mean(values):
    total = 0
    for value in values:
        total += value
    return total / len(values)

def spread(values):
    centre = mean(values)
    return mean([(value - centre) ** 2 for value in values]) ** 0.5
"""
_EDITS = ("Rename `total` to `result`", "Rename `centre` to `middle`", "Rename `spread` to `deviation`")


def get_config() -> dict:
    return {
        "target": "engine",
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "prompts": [[{"role": "user", "content": f"{edit}, and repeat all the code:\n\n{_CODE}"}] for edit in _EDITS],
        "sampling": {"max_tokens": 80},
        # One request at a time, where drafts help most, and few shapes to compile.
        "max_num_seqs": 1,
        "max_num_batched_tokens": 32,
        "max_model_len": 512,
        "num_pages": 64,
        # The runs with no speculation are all alike, so they also show how much timings vary.
        "grid": {"draft_tokens": [1, 3, 7, 15], "speculation": ["ngram", None]},
        "plot_metrics": ["output_tokens_per_s", "acceptance_rate", "accepted_drafts"],
    }
