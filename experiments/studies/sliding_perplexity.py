"""Streams real text through a small sliding context, and plots its perplexity with and without kept tokens.

    pip install -e '.[plot]'
    python experiments/studies/sliding_perplexity.py

The default text is Python's reference manual, as the standard library carries it for `help()`.
"""

from pathlib import Path
from pydoc_data import topics

import matplotlib.pyplot as plt
import numpy as np
from absl import app, flags

import mirjax

MODEL = flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A hub id or a folder.")
TEXT = flags.DEFINE_string("text", None, "A UTF-8 file to stream in place of the manual.")
TOKENS = flags.DEFINE_integer("tokens", 20_000, "How much of it to stream.")
CONTEXT = flags.DEFINE_integer("max_model_len", 256, "The tokens that each token sees.")
KEEP = flags.DEFINE_list("keep_tokens", "0,4", "The counts of kept first tokens to compare.")
PLOT = flags.DEFINE_string("plot", "sliding_perplexity.png", "Where to write the plot.")
SMOOTHING = 1000


def losses(text: str, keep: int) -> np.ndarray:
    """The negative log-probability of each token but the first."""
    with mirjax.LLM(MODEL.value, context_overflow="slide", max_model_len=CONTEXT.value, keep_tokens=keep) as llm:
        tokens = llm.tokenizer(text, verbose=False).input_ids[: TOKENS.value]
        (completion,) = llm.generate([tokens], mirjax.SamplingParams(max_tokens=1, prompt_logprobs=True))
    if completion.error or len(tokens) < TOKENS.value:
        raise app.UsageError(completion.error or f"the text has only {len(tokens)} tokens; lower --tokens")
    return -np.array(completion.prompt_logprobs[1:])


def main(_: list[str]) -> None:
    # Several topics have the same text.
    text = Path(TEXT.value).read_text("utf-8") if TEXT.value else "\n".join(dict.fromkeys(topics.topics.values()))
    figure, axes = plt.subplots(figsize=(7, 3.2), layout="constrained")
    perplexities, width = [], min(SMOOTHING, TOKENS.value // 4)
    for keep in map(int, KEEP.value):
        token_losses = losses(text, keep)
        perplexities.append(np.exp(token_losses.mean()))
        print(f"{keep} kept: perplexity {perplexities[-1]:.2f}, {perplexities[-1] / perplexities[0]:.3f} of the first")
        recent = np.exp(np.convolve(token_losses, np.ones(width) / width, "valid"))
        axes.plot(np.arange(width, len(token_losses) + 1), recent, label=f"{keep} kept: {perplexities[-1]:.1f} overall")
    title = f"{Path(MODEL.value).name} with a context of {CONTEXT.value} tokens"
    axes.set(title=title, xlabel="position", ylabel=f"perplexity of the last {width}", ylim=(0, None))
    axes.legend()
    figure.savefig(PLOT.value, dpi=100)


if __name__ == "__main__":
    app.run(main)
