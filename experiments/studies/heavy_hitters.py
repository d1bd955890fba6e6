"""H2O (arXiv 2306.14048) as an attention of one's own: its perplexity beside full attention's and a window's.

    python experiments/studies/heavy_hitters.py

The text is Python's reference manual, as the standard library carries it for `help()`.
"""

import dataclasses
from pydoc_data import topics

import jax
import jax.numpy as jnp
from absl import app, flags
from jax import Array

import mirjax


@dataclasses.dataclass(frozen=True)
class HeavyHitters:
    """Each key head keeps its `recent` latest keys, and the `heavy` others that have had the most attention."""

    recent: int
    heavy: int

    def init(self, spec: mirjax.LayerSpec) -> tuple:
        places = spec.kv_heads, self.recent + self.heavy
        empty = jnp.zeros((*places, spec.head_dim), spec.dtype)
        return empty, empty, jnp.full(places, -1), jnp.zeros(places)

    def attend(self, state: tuple, q: Array, k: Array, v: Array, context: mirjax.AttentionContext) -> tuple:
        (_, _, positions, totals), now = state, context.position
        worth = jnp.where(positions < 0, -1, jnp.where(positions > now - self.recent, jnp.inf, totals))
        place = jnp.arange(len(k)), worth.argmin(1)
        keys, values, positions, totals = (x.at[place].set(new) for x, new in zip(state, (k, v, now, 0), strict=True))
        oldest = 0 if context.window is None else jnp.maximum(now + 1 - context.window, 0)
        scores = jnp.einsum("hgd,hkd->hgk", q.reshape(len(k), -1, q.shape[1]), keys).astype(float) * context.scale
        scores = jnp.where(positions[:, None] >= oldest, scores, -jnp.inf)
        sinks = -jnp.inf if context.sinks is None else context.sinks.reshape(len(k), -1, 1)
        weights = jnp.exp(scores - jnp.logaddexp(jax.nn.logsumexp(scores, 2, keepdims=True), sinks))
        return (weights @ values).reshape(q.shape), (keys, values, positions, totals + weights.sum(1))


def perplexity(attention: HeavyHitters | str) -> float:
    model, length, text = flags.FLAGS.model, flags.FLAGS.tokens, "\n".join(dict.fromkeys(topics.topics.values()))
    with mirjax.LLM(model, attention=attention, max_model_len=length, scan_layers=True, progress=False) as llm:
        tokens = llm.tokenizer(text, verbose=False).input_ids[:length]
        return float(jnp.exp(-llm.score([tokens[:1]], [tokens[1:]])[0].total / (len(tokens) - 1)))


def main(_: list[str]) -> None:
    print(f"full attention: {perplexity('auto'):.2f}")
    for keys in map(int, flags.FLAGS.budgets):
        window, hitters = perplexity(HeavyHitters(keys, 0)), perplexity(HeavyHitters(keys - keys // 2, keys // 2))
        print(f"{keys} keys: {window:.2f} with a window, {hitters:.2f} with heavy hitters")


if __name__ == "__main__":
    flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "A hub id or a folder.")
    flags.DEFINE_integer("tokens", 2048, "How much of the text to score.", lower_bound=2)
    flags.DEFINE_list("budgets", "64,256", "The numbers of keys to keep.")
    app.run(main)
