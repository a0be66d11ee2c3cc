"""Lanes: the fixed parts into which batches, environments and replay are divided.

Workers divide the lanes among themselves, so what a run computes does not depend on their number.
"""

import dataclasses


def share(total: int, parts: int, first: int, stop: int) -> range:
  """The items of `range(total)` that fall to parts `first..stop-1` of `parts` near-equal ones."""
  return range(first * total // parts, stop * total // parts)


@dataclasses.dataclass(frozen=True)
class Lanes:
  """One worker's view of the lanes."""

  count: int
  rank: int = 0
  workers: int = 1

  @property
  def mine(self) -> range:
    return share(self.count, self.workers, self.rank, self.rank + 1)

  def of_lane(self, total: int, lane: int) -> range:
    """The items of `range(total)` that belong to one lane."""
    return share(total, self.count, lane, lane + 1)

  def of_worker(self, total: int) -> range:
    """The items of `range(total)` that belong to this worker's lanes."""
    return share(total, self.count, self.mine.start, self.mine.stop)
