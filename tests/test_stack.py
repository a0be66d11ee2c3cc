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


def test_a_run_imports_keras_2_only_when_it_is_asked_for(tmp_path):
  code = """if True:
    import sys
    from trainer import main
    try:
      main.main()
    except SystemExit as ended:
      assert not ended.code and not {"tf_keras", "tensorflow_probability"} & set(sys.modules)
    tf = sys.modules["tensorflow"]  # So the run was in this process.
    assert tf.keras.optimizers.Adam.__module__.startswith("tf_keras.")
  """
  flags = runs.command(tmp_path, "gin/ppo_cartpole.gin", "gin/debug.gin", "Run.jit = False")[3:]
  subprocess.run([sys.executable, "-c", code, *flags], cwd=runs.ROOT, check=True)
