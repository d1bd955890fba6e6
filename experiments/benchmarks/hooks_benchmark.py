"""Measures a sweep of activation patches against transformers and TransformerLens, and the cost of a capture.

The sweep patches the residual stream of a clean prompt into a corrupted one, at every layer and position, and reads the
last logits. The peers run all of a layer's positions as one batch. Every time includes the clean run.
TransformerLens 4 is timed if it is installed.
"""

import functools
import importlib.util

import numpy as np
import torch
import transformers
from absl import app, flags
from timing import summary, take_turns, usable_cores, wait_until_idle
from workloads import passages

import mirjax

MODEL = flags.DEFINE_string("model", "openai-community/gpt2", "A hub id or a folder, of the GPT-2 family.")
PARTS = flags.DEFINE_multi_enum("part", ["sweep", "capture"], ["sweep", "capture"], "What to measure.")
TOKENS = flags.DEFINE_integer("tokens", 64, "The tokens of the sweep's prompt, and those that a capture decodes.")
BATCH = flags.DEFINE_integer("batch", 32, "The requests that capture.")
REPEATS = flags.DEFINE_integer("repeats", 3, "Rounds to time, after one that compiles.")


def our_sweep(llm: mirjax.LLM, clean: list[int], corrupt: list[int]) -> np.ndarray:
    llm.clear_cache()
    one_token = functools.partial(mirjax.SamplingParams, max_tokens=1, temperature=0)
    source, _ = llm.generate([clean, corrupt], [one_token(capture="layers.*.resid_pre"), one_token()])
    params = [
        one_token(patch={site: {position: value}}, return_logits=True)
        for site, values in source.activations.items()
        for position, value in enumerate(values)
    ]
    return np.concatenate([completion.logits for completion in llm.generate([corrupt] * len(params), params)])


@torch.inference_mode()
def transformers_sweep(model: torch.nn.Module, clean: list[int], corrupt: list[int]) -> np.ndarray:
    options, positions = {"logits_to_keep": 1, "use_cache": False}, torch.arange(len(clean))
    states, logits = model(torch.tensor([clean]), output_hidden_states=True, **options).hidden_states, []
    for block, values in zip(model.transformer.h, states, strict=False):

        def patch(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...], values: torch.Tensor = values) -> None:
            inputs[0][positions, positions] = values[0]

        with block.register_forward_pre_hook(patch):
            logits.append(model(torch.tensor([corrupt] * len(corrupt)), **options).logits[:, 0])
    return torch.cat(logits).numpy()


@torch.inference_mode()
def lens_sweep(model: torch.nn.Module, clean: list[int], corrupt: list[int]) -> np.ndarray:
    """Like the others, it computes only the last position's logits."""
    positions, logits = torch.arange(len(clean)), []
    names, options = [f"blocks.{layer}.hook_in" for layer in range(model.cfg.n_layers)], {"logits_to_keep": 1}
    _, cache = model.run_with_cache(torch.tensor([clean]), names_filter=names, **options)
    for name in names:

        def patch(resid: torch.Tensor, hook: object, values: torch.Tensor = cache[name]) -> torch.Tensor:
            resid[positions, positions] = values[0]
            return resid

        tokens = torch.tensor([corrupt] * len(corrupt))
        logits.append(model.run_with_hooks(tokens, fwd_hooks=[(name, patch)], use_cache=False, **options)[:, 0])
    return torch.cat(logits).numpy()


def measure_sweep(llm: mirjax.LLM, text: list[int]) -> None:
    clean, corrupt = np.resize(text, (2, TOKENS.value)).tolist()
    peer = transformers.AutoModelForCausalLM.from_pretrained(MODEL.value, dtype="float32").eval()
    sweeps = {"mirjax": (our_sweep, llm), "transformers": (transformers_sweep, peer)}
    if importlib.util.find_spec("transformer_lens"):
        from transformer_lens import TransformerBridge

        sweeps["TransformerLens"] = lens_sweep, TransformerBridge.boot_transformers(MODEL.value, device="cpu")
    logits = {}

    def run(name: str) -> None:
        sweep, model = sweeps[name]
        logits[name] = sweep(model, clean, corrupt)

    seconds = timed({name: functools.partial(run, name) for name in sweeps})
    for name, samples in seconds.items():
        line = f"{name:16}{summary(samples, 2)} s for {len(logits[name])} patches"
        if name != "mirjax":
            line += f", with logits within {np.abs(logits[name] - logits['mirjax']).max():.1e}"
            line += f". Measured: mirjax is {summary(samples / seconds['mirjax'], 2)} times as fast"
        print(line)


def measure_capture(llm: mirjax.LLM, text: list[int]) -> None:
    """The prompts are short, so nearly all of the time is decode."""
    prompts = np.resize(text, (BATCH.value, 4)).tolist()

    def run(**fields: str) -> None:
        llm.clear_cache()
        params = mirjax.SamplingParams(max_tokens=TOKENS.value, temperature=0, ignore_eos=True, **fields)
        assert all(completion.error is None for completion in llm.generate(prompts, params))

    seconds = timed({"plain": run, "capturing": functools.partial(run, capture="layers.-1.resid_pre")})
    for name, samples in seconds.items():
        print(f"{name:16}{summary(len(prompts) * TOKENS.value / samples, 0)} tokens a second")
    print(f"Measured: a capture takes {summary(seconds['capturing'] / seconds['plain'], 3)} times as long")


def timed(runs: dict) -> dict[str, np.ndarray]:
    times = take_turns(runs, 1 + REPEATS.value, before=lambda name: wait_until_idle())
    return {name: np.array(samples[1:]) for name, samples in times.items()}


def main(_: list[str]) -> None:
    torch.set_num_threads(usable_cores())
    llm = mirjax.LLM(MODEL.value, dtype="float32", progress=False)
    text = llm.tokenizer.encode(" ".join(passages(4, 50, 100)))
    for part in PARTS.value:
        {"sweep": measure_sweep, "capture": measure_capture}[part](llm, text)


if __name__ == "__main__":
    app.run(main)
