"""tunix's own GRPO learner trains on the engine's rollouts."""

import functools

import jax
import numpy as np
import optax
import pytest
import tunix
from flax import nnx
from jax.sharding import Mesh

import mirjax
from support.engines import SMALL
from support.tunix_models import (
    PAD,
    make_actor,
    make_tokenizer,
    right_padded,
    rollout_config,
    trainer_logps,
    with_lora,
)

GROUP, TEMPERATURE = 4, 0.9
PROBE = np.array([[PAD, 256, 3, 4], [256, 9, 8, 7]]), right_padded([np.arange(12), np.arange(100, 107)])


def mesh_of(first, shape=(1, 1)):
    return Mesh(np.reshape(jax.devices()[first : first + np.prod(shape)], shape), ("fsdp", "tp"))


def make_cluster(lora, steps, trainer_mesh, rollout_mesh, *, folder=None, **options):
    roles = {tunix.Role.ACTOR: trainer_mesh, tunix.Role.REFERENCE: trainer_mesh, tunix.Role.ROLLOUT: rollout_mesh}
    training = tunix.RLTrainingConfig(
        actor_optimizer=optax.adam(3e-3), eval_every_n_steps=100, max_steps=steps, checkpoint_root_directory=folder
    )
    config = tunix.ClusterConfig(
        role_to_mesh=roles,
        rollout_engine=functools.partial(mirjax.tunix.Rollout, **SMALL),
        training_config=training,
        rollout_config=rollout_config(temperature=TEMPERATURE, seed=jax.random.key(0)),
        **options,
    )
    actor = with_lora(make_actor()) if lora else make_actor()
    return tunix.RLCluster(actor=actor, reference=make_actor(), tokenizer=make_tokenizer(), cluster_config=config)


def held_logps(cluster):
    """Asserts that the engine and the trainer agree on fixed tokens, and returns their log-probabilities."""
    wanted = trainer_logps(cluster.actor_trainer.model, *PROBE, TEMPERATURE)
    np.testing.assert_allclose(cluster.rollout.get_per_token_logps(*PROBE), wanted, atol=1e-4, rtol=0)
    return wanted


def train(cluster, steps, num_iterations=1):
    """Returns each group's completions, and `held_logps` at the start and after each step."""
    groups, held, sync_weights = [], [held_logps(cluster)], cluster.sync_weights

    def reward(prompts, completions, **_):
        groups.extend(completions[first : first + GROUP] for first in range(0, len(completions), GROUP))
        return [float(sum(map(str.isalpha, text))) for text in completions]

    def sync_and_check():
        sync_weights()
        held.append(held_logps(cluster))

    cluster.sync_weights = sync_and_check
    learner = tunix.GRPOLearner(cluster, tunix.GRPOConfig(num_generations=GROUP, num_iterations=num_iterations), reward)
    learner.train([{"prompts": np.array(["One, two", "Hi"])}] * steps)
    return groups, held


def assert_trained(groups, held, steps):
    assert (len(groups), len(held)) == (2 * steps, steps + 1)
    assert [len(set(group)) for group in groups] == [GROUP] * len(groups)
    changes = np.abs(np.diff(held, axis=0)).max(axis=(1, 2))
    assert changes.min() > 0.01, "a stale engine would have passed"


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize(
    ("trainer_mesh", "rollout_mesh"),
    [((0,), (0,)), ((0, (2, 2)), (0, (2, 2))), ((0, (2, 1)), (4, (1, 2)))],
    ids=["one device", "shared mesh", "separate meshes"],
)
def test_the_engine_holds_the_trainers_weights_after_each_step(lora, trainer_mesh, rollout_mesh):
    cluster = make_cluster(lora, 3, mesh_of(*trainer_mesh), mesh := mesh_of(*rollout_mesh))
    with cluster.rollout.llm as llm:
        assert_trained(*train(cluster, 3), steps=3)
        weights = llm.weights()
        assert weights["model.norm.weight"].devices() <= set(mesh.devices.flat)
        assert (llm.config.data_parallel_size, llm.config.tensor_parallel_size) == mesh.devices.shape
    trained = cluster.actor_trainer.model.layers[1].mlp.up_proj.kernel[...]
    np.testing.assert_array_equal(weights["model.layers.1.mlp.up_proj.weight"], np.asarray(trained).T)
    assert np.array_equal(trained, make_actor().layers[1].mlp.up_proj.kernel[...]) == lora


def test_a_batch_that_is_used_twice_takes_its_old_logprobs_from_the_engine():
    cluster = make_cluster(False, 4, mesh_of(0), mesh_of(0))
    with cluster.rollout.llm:
        assert_trained(*train(cluster, 2, num_iterations=2), steps=2)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_the_trainer_may_be_offloaded(lora):
    cluster = make_cluster(lora, 2, mesh_of(0), mesh_of(0), offload_to_cpu=True)
    with cluster.rollout.llm:
        assert_trained(*train(cluster, 2), steps=2)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_a_resumed_run_samples_from_the_restored_weights(lora, tmp_path):
    first = make_cluster(lora, 1, mesh_of(0), mesh_of(0), folder=str(tmp_path))
    with first.rollout.llm:
        _, (initial, trained) = train(first, 1)
    resumed = make_cluster(lora, 2, mesh_of(0), mesh_of(0), folder=str(tmp_path))
    with resumed.rollout.llm:
        np.testing.assert_allclose(held_logps(resumed), trained, atol=1e-6)
    assert np.abs(trained - initial).max() > 0.01


def test_it_runs_under_the_transfer_guards_that_tunix_sets():
    cluster = make_cluster(True, 1, mesh_of(0), mesh_of(0))
    with cluster.rollout.llm, mesh_of(2, (2, 1)), jax.transfer_guard("disallow_explicit"):
        cluster.rollout.update_params(nnx.state(cluster.actor_trainer.model, nnx.LoRAParam), (nnx.LoRAParam,))
        assert len(cluster.generate(["Hi"] * 2).text) == 2
