"""`Rollout`, which runs tunix's rollouts on an `LLM`."""

import functools
import json
import logging
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

from mirjax.jax_scope import engine_scope
from mirjax.llm import LLM
from mirjax.tunix import weights
from mirjax.tunix.actor import arrays_in, base_arrays, lora_scales
from mirjax.tunix.configs import config_json
from mirjax.types.errors import InvalidArgumentError, MirjaxError
from mirjax.types.outputs import Completion
from mirjax.types.params import SamplingParams

logger = logging.getLogger("mirjax")
_ADAPTER = "actor"
# The rest of an accelerator's memory is for the trainer, which takes most of it only at its first step.
_MEMORY_UTILIZATION = 0.3


class Rollout(BaseRollout):
    """A rollout engine for tunix: `ClusterConfig(rollout_engine=mirjax.tunix.Rollout)`.

    tunix gives the first four arguments. Give any others with `functools.partial`.

    Args:
        rollout_actor: A Llama, Qwen2, Qwen3 or Gemma 3 of tunix's, with or without qwix's LoRA.
        tokenizer: Any that tunix takes.
        mesh: The devices to run on.
        rollout_config: The config for training.
        logps_temperature: The temperature of `get_per_token_logps`. By default it is that of `rollout_config`, as in
            tunix's GRPO loss. Its PPO loss needs 1.
        **fields: Fields of `EngineConfig`.

    Attributes:
        llm: The engine. It takes token ids, as it has no tokenizer.
        lora: The name of the actor's adapter in the engine, or None if it has none.
    """

    @engine_scope()
    def __init__(
        self,
        *,
        rollout_actor: nnx.Module,
        tokenizer: Any,
        mesh: Mesh | None,
        rollout_config: RolloutConfig,
        logps_temperature: float | None = None,
        **fields: Any,
    ) -> None:
        config = config_json(rollout_actor)
        self._actor, self._scales = rollout_actor, lora_scales(rollout_actor)
        self._tokenizer = tokenizer if isinstance(tokenizer, TokenizerAdapter) else TokenizerAdapter(tokenizer)
        self._logps_temperature = _temperature(rollout_config) if logps_temperature is None else logps_temperature
        self._lock, self._synced, self._samples_drawn = threading.RLock(), False, 0

        tensors = weights.checkpoint_tensors(base_arrays(rollout_actor))
        adapters = weights.adapters(arrays_in(nnx.state(rollout_actor), nnx.LoRAParam), self._scales)
        self.lora = _ADAPTER if adapters and weights.can_stay_apart(adapters) else None
        fields = _default_fields(rollout_config, tensors, fields) | fields
        if self.lora:
            fields = {"max_loras": 1, "max_lora_rank": max(len(a) for a, _ in adapters.values())} | fields
        else:
            tensors = weights.merged(tensors, adapters)

        self._folder = tempfile.TemporaryDirectory(prefix="mirjax-tunix-")
        config["max_position_embeddings"] = fields["max_model_len"]
        Path(self._folder.name, "config.json").write_text(json.dumps(config))
        self.llm = LLM(self._folder.name, weights=tensors, mesh=None if mesh is None or mesh.empty else mesh, **fields)
        if self.lora:
            self.llm.add_lora(self.lora, weights.peft_tensors(adapters))

    @engine_scope()
    def generate(self, prompts: str | Sequence[str], rollout_config: RolloutConfig, **kwargs: Any) -> RolloutOutput:
        """One sample of each prompt. Its tokens include the one that ended it, and its text does not."""
        self._sync_once()
        encoded = [self._encode(str(prompt)) for prompt in ([prompts] if isinstance(prompts, str) else prompts)]
        contexts = [self._without_padding(tokens) for tokens in encoded]
        self._require_room(contexts, rollout_config.max_tokens_to_generate)
        params = [self._sampling_params(rollout_config, seed) for seed in self._seeds(rollout_config, len(contexts))]
        completions = self.llm.generate(contexts, params)
        _require_success(completions)
        texts = [done.token_ids[:-1] if done.finish_reason == "stop" else done.token_ids for done in completions]
        return RolloutOutput(
            text=[self._tokenizer.decode(tokens) for tokens in texts],
            logits=None,
            tokens=[np.array(done.token_ids, np.int32) for done in completions],
            left_padded_prompt_tokens=self._left_padded(encoded, rollout_config.max_prompt_length),
            logprobs=self._logprobs(completions, rollout_config) if rollout_config.return_logprobs else None,
        )

    @engine_scope()
    def get_per_token_logps(
        self, prompt_tokens: Int[Array, "batch prompt"], completion_tokens: Int[Array, "batch completion"]
    ) -> Float[Array, "batch completion"]:
        """The log-probability of each completion token, and 0 for padding."""
        self._sync_once()
        prompts, completions = np.asarray(prompt_tokens), np.asarray(completion_tokens)
        real, logps = completions != self.pad_id(), np.zeros(completions.shape, np.float32)
        if len(rows := np.flatnonzero(real.any(axis=1))):
            contexts = [prompts[row][prompts[row] != self.pad_id()].tolist() for row in rows]
            continuations = [completions[row][real[row]].tolist() for row in rows]
            logps[real] = np.concatenate(self._score(contexts, continuations, self._logps_temperature))
        return jnp.asarray(logps)

    @engine_scope()
    def update_params(self, params: nnx.State, filter_types: tuple[Any, ...] | None = None) -> None:
        """Loads the trainer's weights. With LoRA it reads only the adapter, since the base is frozen."""
        if not (trained := arrays_in(params, nnx.LoRAParam if self._scales else nnx.Param)):
            return  # With `offload_to_cpu`, tunix also sends the state of `model()` and of the reference model.
        with self._lock:
            adapters = weights.adapters(trained, self._scales)
            if self.lora:
                self.llm.add_lora(self.lora, weights.peft_tensors(adapters))
            else:
                base = base_arrays(self._actor) if adapters else trained
                self.llm.update_weights(weights.merged(weights.checkpoint_tensors(base), adapters))
            self._synced = True

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> None:
        """None, because tunix never calls `update_params` if this shares the actor's weights."""
        return None

    def _sync_once(self) -> None:
        """tunix restores a checkpoint into the actor after it has built the rollout, and does not sync it."""
        with self._lock:
            if not self._synced:
                self.update_params(nnx.state(self._actor))

    def _encode(self, prompt: str) -> list[int]:
        """As tunix's own sampler does, it starts with exactly one BOS token if the tokenizer has one."""
        start = [self._tokenizer.bos_id()] if self._tokenizer.bos_id() else []
        return self._tokenizer.dedup_bos_ids(start + list(self._tokenizer.encode(prompt)))

    def _without_padding(self, tokens: list[int]) -> list[int]:
        """The trainer masks the pad token wherever it is, so the engine must not see it either."""
        pad = self.pad_id()
        if pad in tokens:
            _warn_of_padding(pad)
        return [token for token in tokens if token != pad]

    def _left_padded(self, prompts: list[list[int]], length: int) -> Int[np.ndarray, "batch length"]:
        """As in tunix's own sampler, a prompt that is too long raises the length to a power of two."""
        if (longest := max(map(len, prompts))) > length:
            length = 1 << (longest - 1).bit_length()
        return np.array([[self.pad_id()] * (length - len(tokens)) + tokens for tokens in prompts], np.int32)

    def _require_room(self, prompts: list[list[int]], max_tokens: int) -> None:
        longest, limit = max(map(len, prompts)), self.llm.config.max_model_len
        if longest + max_tokens > limit:
            raise InvalidArgumentError(
                f"a prompt of {longest} tokens and max_tokens_to_generate={max_tokens} need {longest + max_tokens} "
                f"tokens, but the engine holds {limit}; raise kv_cache_size in the RolloutConfig for training, or "
                "max_model_len if you gave that"
            )

    def _sampling_params(self, config: RolloutConfig, seed: int | None) -> SamplingParams:
        return SamplingParams(
            seed=seed,
            max_tokens=config.max_tokens_to_generate,
            temperature=0 if _is_greedy(config) else config.temperature,
            top_k=config.top_k or 0,
            top_p=1 if config.top_p is None else config.top_p,
            # The trainer would hide a sampled pad token from those after it, so none may come after it.
            stop_token_ids=[*(config.eos_tokens or [self.eos_id()]), self.pad_id()],
            ignore_eos=True,
            logprobs_mode="raw" if _temperature(config) == 1 else "processed",
            lora=self.lora,
        )

    def _seeds(self, config: RolloutConfig, count: int) -> list[int | None]:
        """A seed for each sample. tunix makes a group by repeating a prompt, and gives every call the same seed."""
        if (seed := config.seed) is None:
            return [None] * count
        if isinstance(seed, jax.Array) and jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
            seed = jax.random.key_data(seed)
        words = [word % 2**64 for word in np.ravel(seed).tolist()]
        with self._lock:
            numbers = range(self._samples_drawn, self._samples_drawn + count)
            self._samples_drawn = numbers.stop
        sequences = (np.random.SeedSequence(words, spawn_key=(number,)) for number in numbers)
        return [int(sequence.generate_state(1, np.uint64)[0]) for sequence in sequences]

    def _logprobs(self, completions: list[Completion], config: RolloutConfig) -> list[np.ndarray]:
        """tunix wants them after the temperature but before top-k and top-p. Sampling gives both or neither."""
        temperature, keeps_all = _temperature(config), (config.top_k or 0) <= 0 and config.top_p == 1
        if temperature == 1 or keeps_all:
            return [np.array(done.logprobs, np.float32) for done in completions]
        contexts = [done.prompt_token_ids for done in completions]
        return self._score(contexts, [done.token_ids for done in completions], temperature)

    def _score(self, contexts: list[list[int]], continuations: list[list[int]], temperature: float) -> list[np.ndarray]:
        scores = self.llm.score(contexts, continuations, temperature, lora=self.lora)
        _require_success(scores)
        return [np.array(score.token_logprobs, np.float32) for score in scores]


def _default_fields(config: RolloutConfig, tensors: Mapping[str, Array], given: Mapping[str, Any]) -> dict[str, Any]:
    """The engine's settings that follow from tunix's."""
    embedding = tensors["model.embed_tokens.weight"]
    fields = {
        "dtype": jnp.dtype(config.data_type or embedding.dtype).name,
        "max_model_len": max(config.kv_cache_size, config.max_prompt_length + config.max_tokens_to_generate),
        "progress": False,
    }
    for name in ("tensor_parallel_size", "data_parallel_size"):
        if getattr(config, name) > 0:
            fields[name] = getattr(config, name)
    if jax.default_backend() != "cpu" and not given.keys() & {"num_pages", "cache_bytes"}:
        fields["gpu_memory_utilization"] = _MEMORY_UTILIZATION
    return fields


def _is_greedy(config: RolloutConfig) -> bool:
    """With no `top_p`, tunix's own sampler is greedy at any temperature."""
    return config.top_p is None or config.temperature == 0


def _temperature(config: RolloutConfig) -> float:
    """What the logits are divided by for their log-probabilities."""
    return config.temperature or 1


def _require_success(results: Sequence[Any]) -> None:
    """A learner cannot leave a sample out, and must not train on one that failed."""
    for index, result in enumerate(results):
        if result.error is not None:
            raise MirjaxError(f"rollout {index} of {len(results)} failed: {result.error}")


@functools.cache
def _warn_of_padding(pad: int) -> None:
    logger.warning(
        "a prompt has the pad token %d, which tunix hides from the model, so the rollouts do too; "
        "set the tokenizer's pad_token to one that no prompt has",
        pad,
    )
