"""PPO with a penalty in place of the clip. Give kl_ppo.gin after any PPO config."""

import gin
import tensorflow as tf

import trainer


@gin.configurable
class PenalizedPPO(trainer.PPO):
  def __init__(self, spec, penalty=3.0):
    super().__init__(spec)
    self.penalty = penalty

  def policy_loss(self, log_prob, old_log_prob, advantage):
    log_ratio = log_prob - old_log_prob
    kl = tf.exp(log_ratio) - 1 - log_ratio
    return self.penalty * kl - tf.exp(log_ratio) * advantage
