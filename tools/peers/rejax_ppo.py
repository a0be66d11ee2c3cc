"""Times rejax's PPO on gymnax's CartPole-v1, with a config's settings and no evaluation."""

from typing import Any

import jax
import rejax
import timing

ROUNDS = 5  # In one compiled call.


def rounds(settings: dict[str, Any]) -> timing.Work:
  count, unroll = settings["OnPolicy.num_envs"], settings["OnPolicy.unroll"]
  ppo = rejax.PPO.create(
    env="CartPole-v1",
    num_envs=count,
    num_steps=unroll,
    num_epochs=settings["OnPolicy.passes"],
    num_minibatches=count * unroll // settings["Run.batch_size"],
    normalize_rewards=settings["Normalization.rewards"],
    agent_kwargs={
      "hidden_layer_sizes": settings["MLP.hidden"],
      "activation": settings["MLP.activation"],
    },
  )
  start = ppo.init_state(jax.random.PRNGKey(0))

  @jax.jit
  def train(state: Any) -> Any:
    return jax.lax.fori_loop(0, ROUNDS, lambda _, each: ppo.train_iteration(each), state)

  def work() -> int:
    jax.block_until_ready(train(start))
    return ROUNDS * count * unroll

  return work


if __name__ == "__main__":
  timing.serve(rounds)
