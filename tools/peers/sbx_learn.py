"""Times Stable-Baselines3 or SBX as it learns with a config's settings."""

import sbx_models
import timing
from stable_baselines3.common import logger


def one_round(library: str, settings: sbx_models.Settings) -> timing.Work:
  source = "OnPolicy" if "OnPolicy.num_envs" in settings else "OffPolicy"
  count = settings[f"{source}.num_envs"]
  steps = count * settings[f"{source}.unroll"]
  if "Atari.game" in settings:
    envs = sbx_models.atari(settings["Atari.game"], count)
  else:
    envs = sbx_models.environments(settings["Gym.id"], count)
  model = (sbx_models.ppo if source == "OnPolicy" else sbx_models.sac)(library, envs, settings)
  model.set_logger(logger.Logger(None, []))  # Or each call would make one.

  def work() -> int:
    model.learn(steps, log_interval=None, reset_num_timesteps=False)
    return steps

  if library == "sbx":  # JAX compiles again in the second round, for the results of the first.
    work()
  return work


if __name__ == "__main__":
  timing.serve(one_round)
