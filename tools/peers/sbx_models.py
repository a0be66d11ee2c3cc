"""Stable-Baselines3's and SBX's models, which have one interface, from a config's settings."""

import importlib
import math
from typing import Any

import gymnasium
import torch
from stable_baselines3.common import env_util, vec_env

Settings = dict[str, Any]  # By their names in Gin.
torch.distributions.Distribution.set_default_validate_args(False)


def environments(id: str, count: int) -> vec_env.VecEnv:
  """All in this process, and with no Monitor."""
  return vec_env.DummyVecEnv([lambda: gymnasium.make(id, disable_env_checker=True)] * count)


def atari(game: str, count: int) -> vec_env.VecEnv:
  """Prepared as in RL Baselines3 Zoo."""
  envs = env_util.make_atari_env(f"ale_py:{game.capitalize()}NoFrameskip-v4", count, seed=0)
  return vec_env.VecFrameStack(envs, 4)


def ppo(library: str, envs: vec_env.VecEnv, settings: Settings, seed: int = 0) -> Any:
  discount, rate = settings.get("PPO.discount", 0.99), settings["Optimizer.learning_rate"]
  network: dict[str, Any] = {}  # For images, the default is the network of Mnih et al. 2015.
  if hidden := settings["MLP.hidden"]:  # Both libraries have tanh, and a second network for values.
    initial_std = settings.get("Head.initial_std", 1)
    network = {"net_arch": hidden, "ortho_init": True, "log_std_init": math.log(initial_std)}
  return importlib.import_module(library).PPO(
    "MlpPolicy" if hidden else "CnnPolicy",
    _normalized(envs, settings, discount),
    learning_rate=lambda left: rate * left if "linear_decay.length" in settings else rate,
    n_steps=settings["OnPolicy.unroll"],
    batch_size=settings["Run.batch_size"],
    n_epochs=settings["OnPolicy.passes"],
    gamma=discount,
    gae_lambda=settings["gae.lambda_"],
    clip_range=settings.get("PPO.clip", 0.2),
    ent_coef=settings.get("PPO.entropy_weight", 0.01),
    max_grad_norm=settings["Optimizer.clip_norm"],
    policy_kwargs=network,
    device="cpu",
    seed=seed,
  )


def sac(library: str, envs: vec_env.VecEnv, settings: Settings) -> Any:
  return importlib.import_module(library).SAC(
    "MlpPolicy",
    _normalized(envs, settings),
    batch_size=settings["Run.batch_size"],
    learning_starts=0,
    train_freq=settings["OffPolicy.unroll"],
    gradient_steps=settings["OffPolicy.updates"],
    policy_kwargs={"net_arch": settings["MLP.hidden"]},
    device="cpu",
    seed=0,
  )


def _normalized(envs: vec_env.VecEnv, settings: Settings, discount: float = 0.99) -> vec_env.VecEnv:
  observations = settings.get("Normalization.observations", False)
  rewards = settings.get("Normalization.rewards", False)
  if not (observations or rewards):
    return envs
  return vec_env.VecNormalize(envs, norm_obs=observations, norm_reward=rewards, gamma=discount)
