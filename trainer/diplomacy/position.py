"""A position as arrays, to and from the text that saved games use.

A position is a dictionary of int32 arrays, for L locations. A unit is 2 * its owner's seat, plus 1
if it is a fleet, and -1 always stands for none.

  year, phase   [], the phase indexing PHASES
  units         [L]
  dislodged     [L]
  retreats      [L, L] bool, where the dislodged unit at each location may go
  centers       [L], the seat that owns each
  last_units    [L], the units at the start of the last movement phase
  last_orders   [L, 3], their orders; see `orders.Order`
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trainer.diplomacy.board import SEA, Board

Position = dict[str, Any]

PHASES = ("SM", "SR", "FM", "FR", "WA")  # The season, then movement, retreat or adjustment.


def phase_type(position: Position) -> str:
  """M, R or A."""
  return PHASES[position["phase"]][1]


def phase_name(position: Position) -> str:
  """Such as S1901M."""
  season, kind = tuple(PHASES[position["phase"]])
  return f"{season}{position['year']}{kind}"


def unit_name(board: Board, unit: int, location: int) -> str:
  """Such as F STP/NC."""
  return f"{'AF'[unit % 2]} {board.locations[location]}"


def from_text(board: Board, name: str, state: Mapping[str, Any]) -> Position:
  """Reads a phase's name, and its `units`, `centers` and `retreats` by power.

  Raises:
    ValueError: if they do not describe a position on this board.
  """
  found = re.fullmatch(r"([SFW])(\d{1,6})([MRA])", name.strip().upper())
  if not found or found[1] + found[3] not in PHASES:
    raise ValueError(f"{name!r} is not the name of a phase, such as 'S1901M'")
  size = len(board.locations)
  position: Position = {
    "year": np.int32(found[2]),
    "phase": np.int32(PHASES.index(found[1] + found[3])),
    "retreats": np.zeros([size, size], bool),
    "last_orders": np.full([size, 3], -1, np.int32),
  }
  for part in ("units", "dislodged", "centers", "last_units"):
    position[part] = np.full(size, -1, np.int32)
  for power, units in state["units"].items():
    for unit in units:
      here, fleet = _unit(board, unit.strip().removeprefix("*"))
      places = position["dislodged" if unit.strip().startswith("*") else "units"]
      if (places[[board.province[here], *board.berths[board.province[here]]]] >= 0).any():
        raise ValueError(f"{unit!r} shares its province with another unit in {name}")
      places[here] = 2 * seat_of(board, power) + fleet
  if np.sum(position["units"] >= 0) + np.sum(position["dislodged"] >= 0) > board.is_center.sum():
    raise ValueError(f"there are more units than centres in {name}")
  for power, centers in state["centers"].items():
    for center in centers:
      here, seat = board.province[_location(board, center)], seat_of(board, power)
      if not board.is_center[here]:
        raise ValueError(f"{center!r} is not a supply centre")
      if position["centers"][here] not in (-1, seat):
        raise ValueError(f"{center!r} has two owners in {name}")
      position["centers"][here] = seat
  for retreats in state.get("retreats", {}).values():
    for unit, places in retreats.items():
      position["retreats"][_unit(board, unit)[0], [_location(board, p) for p in places]] = True
  return position


def stack(positions: Sequence[Position]) -> Position:
  """A batch of positions as the rules take it, in which no game is `over` or `drawn`."""
  flags = {name: np.zeros(len(positions), bool) for name in ("over", "drawn")}
  return {name: np.stack([one[name] for one in positions]) for name in positions[0]} | flags


def to_text(board: Board, position: Position, seat: int) -> dict[str, Any]:
  """One player's `units`, `centers` and `retreats`. The dislodged are only among the last."""

  def own(part: str) -> dict[str, int]:
    places = np.flatnonzero(position[part] // 2 == seat).tolist()
    return {unit_name(board, position[part][here], here): here for here in places}

  def names(chosen: np.ndarray) -> list[str]:
    return [board.locations[here] for here in np.flatnonzero(chosen)]

  return {
    "units": list(own("units")),
    "centers": names(position["centers"] == seat),
    "retreats": {unit: names(position["retreats"][at]) for unit, at in own("dislodged").items()},
  }


def seat_of(board: Board, power: str) -> int:
  if power.lower() not in board.powers:
    raise ValueError(f"{power!r} is not a power of the map {board.name!r}")
  return board.powers.index(power.lower())


def _location(board: Board, name: str) -> int:
  if (place := name.strip().upper()) not in board.index:
    raise ValueError(f"{name!r} is not a place on the map {board.name!r}")
  return board.index[place]


def _unit(board: Board, text: str) -> tuple[int, bool]:
  kind, _, place = text.strip().upper().partition(" ")
  if kind not in ("A", "F"):
    raise ValueError(f"{text!r} is not a unit, such as 'A PAR'")
  here = _location(board, place)
  province = board.province[here]
  on_land = [] if board.area[here] == SEA else [province]
  allowed = board.berths[province] if kind == "F" else on_land
  if here not in allowed:
    meant = " or ".join(f"{kind} {board.locations[there]}" for there in allowed)
    raise ValueError(f"{text!r} must be {meant}" if meant else f"{text!r} cannot stand there")
  return here, kind == "F"
