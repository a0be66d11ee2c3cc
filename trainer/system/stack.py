"""Checks that the installed TensorFlow and Keras belong together, and speeds up their import."""

import contextlib
import importlib.metadata
import sys
from collections.abc import Iterator

from trainer import errors
from trainer.system import host

# Keras imports these if it can, for audio files, sparse inputs, galleries and estimators.
_KERAS_EXTRAS = "scipy", "matplotlib", "cv2", "sklearn"
# TensorFlow imports all of Keras 2 through this if it can, and otherwise at the first `tf.keras`.
_KERAS_2 = "tf_keras.src.optimizers"

own_process = False  # Whether this process is one of Lockstep's commands, and not a user's program.


@contextlib.contextmanager
def importing() -> Iterator[None]:
  """Import TensorFlow and Keras in here. Lockstep's own processes leave out Keras's extras."""
  if "tensorflow" in sys.modules:
    yield
    return
  hidden = [name for name in (*_KERAS_EXTRAS, _KERAS_2) if own_process and name not in sys.modules]
  sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
  try:
    with host.lasting_objects():
      yield
  finally:
    for name in hidden:
      del sys.modules[name]


def _minor(name: str) -> str | None:
  try:
    return ".".join(importlib.metadata.version(name).split(".")[:2])
  except importlib.metadata.PackageNotFoundError:
    return None


def check() -> None:
  """A wrong mix otherwise fails deep inside a library, or only on several workers."""
  if (loaded := sys.modules.get("keras")) and loaded.config.backend() != "tensorflow":
    raise errors.InputError(
      f"Keras was imported with KERAS_BACKEND={loaded.config.backend()}, but Lockstep needs "
      "tensorflow. Restart Python, and import trainer before keras."
    )
  tensorflow, keras, legacy = _minor("tensorflow"), _minor("keras"), _minor("tf-keras")
  if not (keras or "").startswith("3."):
    problem = f"Keras 3, but keras is {keras or 'not installed'}"
  elif not legacy or tensorflow not in (None, legacy):  # It may go by another name, as on a Mac.
    problem = (
      f"a tf-keras that matches tensorflow {tensorflow}, but it is {legacy or 'not installed'}"
    )
  else:
    return
  raise errors.InputError(
    f"Lockstep needs {problem}. In a clean environment, run `pip install .` in its checkout."
  )
