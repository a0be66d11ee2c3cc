"""Packaging. Exact versions for development are locked in requirements/."""

import pathlib
import shutil

import setuptools
from setuptools.command import build_py

HERE = pathlib.Path(__file__).resolve().parent


class WithConfigs(build_py.build_py):
  """Puts the configs and the samples inside the package, which is the only top-level name."""

  def run(self) -> None:
    super().run()
    for folder in () if self.editable_mode else ("gin", "datasets"):
      target = pathlib.Path(self.build_lib, "trainer", folder)
      shutil.rmtree(target, ignore_errors=True)
      shutil.copytree(HERE / folder, target, ignore=shutil.ignore_patterns("*.py", "__pycache__"))


setuptools.setup(
  name="lockstep",
  version="0.1.0",
  description="A TensorFlow trainer for learning from rollouts on one to many machines.",
  long_description=(HERE / "README.md").read_text(encoding="utf-8"),
  long_description_content_type="text/markdown",
  license="Apache-2.0",
  python_requires=">=3.11",
  packages=setuptools.find_packages(include=["trainer", "trainer.*"]),
  cmdclass={"build_py": WithConfigs},
  package_data={"trainer": ["py.typed"]},
  install_requires=[
    "absl-py>=2.1",
    "cloudpickle>=2",
    "fsspec>=2025.2",
    "gcsfs>=2025.2",
    "gin-config==0.5.0",  # trainer.config reads its private state.
    "google-crc32c>=1.5",
    "gymnasium>=1.3,<2",
    "keras>=3.16,<3.17",
    "ml-dtypes!=0.7.0",  # Importing that version takes 0.7 s, and TensorFlow always does.
    "numpy>=2,<2.6",  # TensorFlow 2.22 cannot be imported beside 2.6.
    "pillow>=10",
    "protobuf>=5",
    "psutil>=6",
    "pyarrow>=16",
    "redis>=5",
    "scipy>=1.15",
    "tensorboard>=2.22,<2.23",
    "tensorflow>=2.22,<2.23",
    # Unpinned it resolves to a broken 0.15, and it does not install on Python 3.12.
    "tf-agents==0.19.0; python_version < '3.12'",
    "tf-keras>=2.22,<2.23",  # It is `tf.keras` in a run, with or without TF-Agents.
    "tqdm>=4.66",
    "xprof>=2.24,<3",
  ],
  extras_require={
    "atari": ["ale-py>=0.11"],
    "cuda": ["tensorflow[and-cuda]"],  # `make lock` leaves its gigabytes out.
    "diplomacy": ["diplomacy==1.1.2"],  # AGPL, so never a requirement.
    "dmc": ["dm-control>=1.0.30"],
    "envpool": ["envpool>=1.2.5,<1.3"],  # `make lock` leaves its 740 MB out.
    "hdf5": ["h5py>=3.11"],
    "minatar": ["minatar>=1.0.15"],  # GPL, so never a requirement.
    "mujoco": ["mujoco>=3.2", "imageio>=2.34"],
    "onnx": ["onnx>=1.24", "onnxruntime>=1.32", "tf2onnx>=1.17,<1.18"],
    "openspiel": ["open-spiel>=2,<3"],
    "pettingzoo": ["pettingzoo>=1.28"],
    "plot": ["matplotlib>=3.9"],
    "poker": ["phevaluator>=0.6"],
    # KerasHub 0.26 to 0.32 import names that Keras 3.16 has moved.
    "pretrained": ["huggingface-hub<1", "keras-hub>=0.25,<0.26", "safetensors"],
    # What gym-pusht needs. It is installed apart, as its pin of pygame conflicts with tf-agents'.
    "pusht": ["opencv-python-headless>=4.9,<5", "pygame>=2.1", "pymunk>=6.6,<7", "shapely>=2,<3"],
    # LeRobot's videos and Diffusion Policy's buffers. zarr 3 conflicts with tf-agents.
    "robots": ["av>=15", "h5py>=3.11", "numcodecs<0.16", "zarr>=2.18,<3"],
    # Its botocore is pinned narrowly, which may conflict with a user's own boto3.
    "s3": ["s3fs>=2025.2"],
    "skills": ["scikit-learn>=1.5"],
    "test": [
      "ai-edge-litert",
      "kubernetes-validate",
      "pytest",
      "pytest-timeout",
      "pytest-xdist",
      "pyyaml",
    ],
    "tournament": ["choix>=0.4", "matplotlib>=3.9"],
    # Draws Gymnasium's classic-control tasks. On Python 3.11, tf-agents brings pygame already.
    "video": ["pygame-ce>=2.4; python_version >= '3.12'"],
  },
  entry_points={"console_scripts": ["lockstep = trainer.__main__:main"]},
)
