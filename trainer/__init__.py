"""Lockstep: a trainer for learning from rollouts on one to many machines."""

import os

# TensorFlow Probability and TF-Agents import only if `tf.keras` is Keras 2. Our networks use
# `import keras`, which stays Keras 3.
os.environ["TF_USE_LEGACY_KERAS"] = "1"
os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
