"""Times mctx's `gumbel_muzero_policy` on the model in an .npz file."""

import functools

import jax
import mctx
import numpy as np
import timing


def predict(weights: dict, state: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
  """Logits, value and reward."""
  outputs = state @ weights["heads"]
  return outputs[:, :-2], outputs[:, -2], outputs[:, -1]


def step(weights: dict, key: jax.Array, action: jax.Array, state: jax.Array) -> tuple:
  hidden = jax.nn.relu(state @ weights["first"] + weights["actions"][action])
  state = jax.numpy.tanh(hidden @ weights["second"])
  logits, value, reward = predict(weights, state)
  discount = jax.numpy.full_like(reward, 0.997)
  output = mctx.RecurrentFnOutput(
    reward=reward, discount=discount, prior_logits=logits, value=value
  )
  return output, state


@functools.partial(jax.jit, static_argnames=["simulations"])
def search(
  weights: dict, state: jax.Array, key: jax.Array, simulations: int, noise: float
) -> tuple:
  logits, value, _ = predict(weights, state)
  root = mctx.RootFnOutput(prior_logits=logits, value=value, embedding=state)
  found = mctx.gumbel_muzero_policy(weights, key, root, step, simulations, gumbel_scale=noise)
  return found.action, found.action_weights


def one_search(case: str, simulations: int) -> timing.Work:
  """The `case` has the weights, the roots' `states`, and the `policy` expected."""
  weights = {name: jax.numpy.asarray(value) for name, value in np.load(case).items()}
  states, expected = weights.pop("states"), weights.pop("policy")
  call = functools.partial(search, weights, states, jax.random.PRNGKey(0), simulations)
  silence, noise = jax.numpy.asarray(0.0), jax.numpy.asarray(1.0)
  # Without noise both must find the same policies, but for near ties, or they do different work.
  if np.mean(np.abs(call(silence)[1] - expected).max(axis=1) < 1e-3) < 0.85:
    raise SystemExit("mctx and Lockstep disagree about the improved policy.")

  def work() -> int:
    jax.block_until_ready(call(noise))
    return len(states) * simulations

  return work


if __name__ == "__main__":
  timing.serve(one_search)
