"""Engines in mid-flight, and the model of the snapshot that the repository keeps."""

import dataclasses
import hashlib
import json

import numpy as np
from safetensors.numpy import save_file

import mirjax
from mirjax.scheduler import Phase
from support.engines import engine, greedy, random_prompts

# Two slots, and a pool that two long requests outgrow.
TIGHT = {"num_pages": 20, "max_num_seqs": 2, "decode_headroom": 0, "admission_reserve": 0}
SPLIT = TIGHT | {"max_num_seqs": 1, "data_parallel_size": 2, "tensor_parallel_size": 2}


def phases(llm):
    def name(state):
        return state.phase.value if state.phase is not Phase.RUNNING else "decode" if state.decoding else "prefill"

    return {name(state) for each in llm._core.replicas.states for state in each.requests.values()}


def finish(llm):
    return [completion for handle in llm.handles() for completion in handle.completions()]


def results(completions):
    """All but the timings, as JSON has it."""
    values = [dataclasses.asdict(each) | {"timings": None} for each in completions]
    return json.loads(json.dumps(values, default=np.ndarray.tolist))


def totals(llm):
    """Two engines that agree on these have done the same work."""
    return {name: value for name, value in llm.stats().items() if name not in ("compilations", "last_step_s")}


def in_mid_flight(llm, steps=2):
    """With two slots, a request is then in decode, one in prefill and one waits."""
    sampled = mirjax.SamplingParams(max_tokens=10, repetition_penalty=1.3, ignore_eos=True)
    handles = list(map(llm.submit, random_prompts(5, 62, 9), (greedy(8), greedy(4), sampled)))
    for _ in range(steps):
        llm.step()
    return handles


def lasting_model(folder):
    """A Llama of the usual tiny shapes, whose weights are the same with any version of any library."""
    shapes = {"model.embed_tokens": (300, 48), "lm_head": (300, 48), "model.norm": (48,)}
    layer = {"input_layernorm": (48,), "post_attention_layernorm": (48,)}
    layer |= {f"self_attn.{name}_proj": (rows, 48) for name, rows in zip("qkvo", (48, 24, 24, 48), strict=True)}
    layer |= {"mlp.gate_proj": (80, 48), "mlp.up_proj": (80, 48), "mlp.down_proj": (48, 80)}
    shapes |= {f"model.layers.{number}.{name}": shape for number in (0, 1) for name, shape in layer.items()}
    tensors = {}
    for name, shape in shapes.items():
        noise = np.frombuffer(hashlib.shake_256(name.encode()).digest(int(np.prod(shape))), np.int8).reshape(shape)
        tensors[f"{name}.weight"] = noise.astype(np.float32) / 256 + (len(shape) == 1)
    sizes = {"vocab_size": 300, "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(
        json.dumps({"architectures": ["LlamaForCausalLM"], "model_type": "llama", **sizes})
    )
    return folder


def lasting_run(model):
    """The engine that `tests/snapshots/snapshot_1` was saved from. That folder is never written again."""
    llm, (first, second) = engine(model, **TIGHT, seed=3), random_prompts(6, 9)
    llm.submit(first, greedy(20, top_logprobs=2, prompt_logprobs=True))
    llm.submit(mirjax.Prompt(token_ids=second, context_key="talk"), greedy(3, n=3, temperature=1))
    for _ in range(4):
        llm.step()
    return llm
