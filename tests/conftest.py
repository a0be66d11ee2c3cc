import pathlib

import pytest

import trainer  # noqa: F401  Sets TensorFlow's environment before any test imports it.

ROOT = pathlib.Path(__file__).resolve().parent.parent


@pytest.fixture
def shared_data():
  """The folder of public sample data that lies beside a checkout, where there is one."""
  path = ROOT.parent / "shared" / "data"
  if not path.is_dir():
    pytest.skip("the public sample data is not at ../shared/data")
  return path


@pytest.fixture(autouse=True)
def clean_gin():
  import gin

  yield
  gin.clear_config()
