"""Makes `datasets/cartpole`: a hand-written controller balancing Gymnasium's CartPole-v1.

python datasets/make_cartpole.py OUT
"""

import sys

import gymnasium
import numpy as np

import trainer

EPISODES, STEPS = 40, 200
GAINS = np.array([0.1, 0.5, 10.0, 2.0])


def main(out: str) -> None:
  environment = gymnasium.make("CartPole-v1", max_episode_steps=STEPS)
  fields = {"action": trainer.Field((), "int32", classes=(2,))}
  with trainer.RolloutWriter(out, fields, metadata={"gym_id": "CartPole-v1"}) as writer:
    for seed in range(EPISODES):
      # Wide starts show the controller recovering, which a clone must learn too.
      observations = [environment.reset(seed=seed, options={"low": -0.15, "high": 0.15})[0]]
      actions, rewards, terminated, truncated = [], [], False, False
      while not (terminated or truncated):
        actions.append(int(GAINS @ observations[-1] > 0))
        observation, reward, terminated, truncated, _ = environment.step(actions[-1])
        observations.append(observation)
        rewards.append(reward)
      writer.add_episode(np.array(observations), actions, rewards, terminated)


if __name__ == "__main__":
  main(sys.argv[1])
