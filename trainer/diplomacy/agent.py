"""Orders as text, for positions in the JSON of the `diplomacy` package."""

import functools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from trainer.agent import Agent
from trainer.arena.search_agent import POSITION
from trainer.diplomacy import board as boards
from trainer.diplomacy import features, position, records
from trainer.diplomacy.position import Position
from trainer.diplomacy.rules import Rules
from trainer.diplomacy.saving import DiplomacyRecorder
from trainer.errors import InputError
from trainer.graph import keys

_WHERE = "agent.act: the position"


class OrdersAgent(Agent):
  """Wraps a loaded policy or search, so that it also takes saved games.

  Given a saved game, one of its phases or a phase's state, as a dictionary or as JSON, `act`
  returns the list of orders of `info["power"]`. Without that, it returns every power's, by name.

  Args:
    agent: plays from one seat's observation, or from `info["position"]`.
    metadata: of the game or the records that it learned from, which names the map.
  """

  def __init__(self, agent: Agent, metadata: Mapping[str, Any]):
    self._agent, self._map = agent, str(metadata["map"])

  @property
  def _board(self) -> boards.Board:
    """Loaded on first use, since some maps need the `diplomacy` package and observations do not."""
    return boards.load(self._map)

  @functools.cached_property
  def _recorder(self) -> DiplomacyRecorder:
    return DiplomacyRecorder(Rules(self._board))

  def reset(self, seed: int | None = None) -> None:
    super().reset(seed)
    self._agent.reset(seed)

  def choose(
    self, observation: Any, info: Mapping[str, Any], action_mask: Any, key: np.ndarray, sample: bool
  ) -> Any:
    if not isinstance(info, Mapping):
      raise InputError("agent.act: `info` must be a dictionary, such as {'power': 'FRANCE'}.")
    if POSITION in info or _is_observation(observation):
      return self._agent.choose(observation, info, action_mask, key, sample)
    board, now = self._board, self._read(observation)
    seats = [self._seat(info["power"])] if "power" in info else range(len(board.powers))
    state, seen = position.stack([now]), features.observe_recorded(board, [now])
    action = np.zeros([1, len(board.powers), board.most_units + 1], np.int32)
    for seat in seats:  # Each decides by itself, as it would in a game.
      own = {name: value[0, seat] for name, value in seen.items()}
      if own["unit_locations"][0] >= 0:
        own_key = keys.at(keys.digest(*key.tolist()), seat)
        action[0, seat] = self._agent.choose(own, {POSITION: state}, None, own_key, sample)
    (phase,) = self._recorder.moves(*tf.nest.map_structure(tf.constant, (state, action)))
    return phase["orders"][board.powers[seats[0]].upper()] if "power" in info else phase["orders"]

  def _seat(self, power: Any) -> int:
    try:
      return position.seat_of(self._board, str(power).strip())
    except ValueError as error:
      names = ", ".join(self._board.powers).upper()
      raise InputError(f"agent.act: in info['power'], {error}. There are {names}.") from None

  def _read(self, given: Any) -> Position:
    """The last position of a saved game, with the orders of the movement phase before it."""
    try:
      game = json.loads(given) if isinstance(given, str | bytes) else given
    except (ValueError, RecursionError) as error:
      raise InputError(f"{_WHERE} is not valid JSON: {error}.") from None
    if not isinstance(game, Mapping) or not {"phases", "state", "units"} & game.keys():
      raise InputError(
        f"{_WHERE} must be a saved game with `phases`, a phase with a `state`, or a state with "
        "`units`. For a diplomacy.Game, give game.get_state()."
      )
    if "phases" not in game:
      phase = game if "state" in game else {**game, "state": game}
      game = {"phases": [phase]}
    if game.get("map", "standard") == "standard":  # Games for two are often saved as on this map.
      game = {**game, "map": self._map}
    record = records.parse(game, _WHERE)
    if record.board is not self._board:
      raise InputError(
        f"{_WHERE} is on the map {record.board.name!r}, but this run's Diplomacy.map is "
        f"{self._board.name!r}."
      )
    if record.completed or not record.positions:
      raise InputError(f"{_WHERE} has no phase left to play. Give an earlier one of its `phases`.")
    now = record.positions[-1]
    if (now["dislodged"] >= 0).any() and "retreats" not in game["phases"][-1]["state"]:
      raise InputError(f"{_WHERE} has a dislodged unit, but no `retreats` to say where it may go.")
    return now


def _is_observation(given: Any) -> bool:
  names = [str(key).rpartition("/")[2] for key in given] if isinstance(given, Mapping) else []
  return "board" in names or "words" in names
