"""transformers' two ways to batch."""

from typing import Any

import torch
import transformers
from timing import usable_cores

from peers.contest import Tokens


def load_transformers(model: str, dtype: str) -> Any:
    torch.set_num_threads(usable_cores())
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype)).eval()


class StaticBatches:
    """Prompts go in order of length. A bare loop over the K/V cache spares it the cost of `generate`.

    A batch that is the same as the last one starts from that one's K/V.
    """

    def __init__(self, model: Any, size: int) -> None:
        self._model, self._size, self.name = model, size, f"transformers, batches of {size}"
        self.clear()

    def generate(self, prompts: list[Tokens], lengths: list[int]) -> list[Tokens]:
        order, outputs = sorted(range(len(prompts)), key=lambda n: len(prompts[n])), {}
        for start in range(0, len(order), self._size):
            members = order[start : start + self._size]
            rows = self._run([prompts[n] for n in members], max(lengths[n] for n in members))
            outputs |= {n: row[: lengths[n]] for n, row in zip(members, rows, strict=True)}
        return [outputs[n] for n in range(len(prompts))]

    def clear(self) -> None:
        self._prompts, self._cache = [], transformers.DynamicCache()

    @torch.inference_mode()
    def _run(self, prompts: list[Tokens], steps: int) -> list[Tokens]:
        width = max(map(len, prompts))
        if prompts == self._prompts:
            self._cache.crop(width - 1 - self._cache.get_seq_length())
        else:
            self._prompts, self._cache = prompts, transformers.DynamicCache()
        padding = torch.tensor([[width - len(prompt)] for prompt in prompts])
        positions, start = torch.arange(width + steps) - padding, self._cache.get_seq_length()
        tokens = [torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])[:, start:]]
        for end in range(width, width + steps):
            out = self._model(
                tokens[-1],
                attention_mask=positions[:, :end] >= 0 if padding.any() else None,
                position_ids=positions[:, end - tokens[-1].shape[1] : end].clamp(min=0),
                cache=self._cache,
                logits_to_keep=1,
            )
            tokens.append(out.logits.argmax(-1))
        return torch.cat(tokens[1:], 1).tolist()


class ContinuousBatches:
    """What `generate_batch` runs, but with a length for each request. It shares the pages of common prefixes.

    A CPU masks one dense attention over the whole step, so `step_tokens` is best far below its default.
    """

    def __init__(self, model: Any, step_tokens: int = 128) -> None:
        self._model, self._step_tokens, self.name = model, step_tokens, f"transformers, continuous by {step_tokens}"

    def generate(self, prompts: list[Tokens], lengths: list[int]) -> list[Tokens]:
        pages = sum((len(prompt) + length) // 16 + 2 for prompt, length in zip(prompts, lengths, strict=True))
        config = transformers.ContinuousBatchingConfig(
            page_size=16, num_blocks=pages, max_batch_tokens=self._step_tokens
        )
        greedy = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
        with self._model.continuous_batching_context_manager(greedy, continuous_batching_config=config) as manager:
            names = [manager.add_request(prompt, max_new_tokens=n) for prompt, n in zip(prompts, lengths, strict=True)]
            outputs = {}
            while len(outputs) < len(names) and manager.is_running():
                if (result := manager.get_result(timeout=1)) and result.is_finished():
                    outputs[result.request_id] = result.generated_tokens
        return [outputs.get(name, []) for name in names]

    def clear(self) -> None:
        """Each call has a cache of its own."""

    def close(self) -> None:
        """Nothing outlives a call."""
