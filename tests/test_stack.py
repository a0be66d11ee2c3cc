import os
import subprocess
import sys

import pytest

from tools import runs


@pytest.mark.parametrize(
  "package, message", [("keras", "Keras 3"), ("tf_keras", "tf-keras that matches")]
)
def test_a_wrong_mix_of_packages_gets_one_message(tmp_path, package, message):
  (tmp_path / f"{package}-2.15.0.dist-info").mkdir()
  (tmp_path / f"{package}-2.15.0.dist-info/METADATA").write_text(
    f"Name: {package}\nVersion: 2.15.0\n"
  )
  command = runs.command(tmp_path / "run", "gin/imitation.gin", "--workers=2")
  variables = os.environ | {"PYTHONPATH": str(tmp_path)}
  ended = subprocess.run(command, cwd=runs.ROOT, env=variables, capture_output=True, text=True)
  assert ended.returncode == 2 and message in ended.stderr and ended.stderr.count("\n") == 1


def test_keras_3_and_tf_agents_work_together_whatever_was_exported():
  pytest.importorskip("tf_agents")
  code = "import trainer; trainer.Policy; import keras, tf_agents.specs; print(keras.__version__)"
  variables = os.environ | {"TF_USE_LEGACY_KERAS": "0", "KERAS_BACKEND": "jax"}
  output = subprocess.check_output([sys.executable, "-c", code], cwd=runs.ROOT, env=variables)
  assert output.startswith(b"3.")
