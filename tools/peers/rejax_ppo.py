"""Times rejax's PPO on 64 gymnax CartPole-v1 environments, and prints one JSON line.

A round is 128 steps of each environment, then 4 passes of 4 mini-batches, with separate 64-64 tanh
networks. All the timed rounds are one compiled call, with no evaluation.
"""

import argparse
import json
import time

import jax
import rejax

ENVIRONMENTS, UNROLL, PASSES, MINI_BATCHES = 64, 128, 4, 4


def main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--rounds", type=int, default=100, help="rounds to time, after compiling")
  rounds = parser.parse_args().rounds
  ppo = rejax.PPO.create(
    env="CartPole-v1",
    num_envs=ENVIRONMENTS,
    num_steps=UNROLL,
    num_epochs=PASSES,
    num_minibatches=MINI_BATCHES,
    agent_kwargs={"hidden_layer_sizes": (64, 64), "activation": "tanh"},
  )

  @jax.jit
  def train(state: object, count: int) -> object:
    return jax.lax.fori_loop(0, count, lambda _, each: ppo.train_iteration(each), state)

  state = ppo.init_state(jax.random.PRNGKey(0))
  for _ in range(2):  # The first call changes weak types in the state, so the second may compile.
    state = jax.block_until_ready(train(state, 1))
  start = time.perf_counter()
  jax.block_until_ready(train(state, rounds))
  seconds = time.perf_counter() - start
  print(json.dumps({"steps_per_second": rounds * ENVIRONMENTS * UNROLL / seconds}))


if __name__ == "__main__":
  main()
