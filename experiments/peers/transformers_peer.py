"""transformers, as a bare loop over its K/V cache, which spares it the cost of `generate`."""

import time

import numpy as np
import torch
import transformers

from peers.run import Run


class TransformersPeer:
    def __init__(self, model: str, threads: int) -> None:
        torch.set_num_threads(threads)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()

    @torch.inference_mode()
    def run(self, prompts: np.ndarray, new_tokens: int) -> Run:
        tokens, cache, times = [torch.tensor(prompts)], None, [time.perf_counter()]
        for _ in range(new_tokens):
            out = self.model(tokens[-1], past_key_values=cache, use_cache=True, logits_to_keep=1)
            cache = out.past_key_values
            tokens.append(out.logits.argmax(-1))
            times.append(time.perf_counter())
        decode_rate = len(prompts) * (new_tokens - 1) / (times[-1] - times[1])
        return Run(prompts.size / (times[1] - times[0]), decode_rate, torch.cat(tokens[1:], 1).numpy())
