"""Replay for every method: steps in rings by lane, sampled as sequences. See `docs/replay.md`."""

from trainer.data.replay.buffer import Replay

__all__ = ["Replay"]
