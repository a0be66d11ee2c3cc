"""Standard Diplomacy and its other maps, as a `Game`."""

from collections.abc import Sequence

import gin
import numpy as np
import tensorflow as tf

from trainer import config, errors
from trainer.data import specs
from trainer.data.importers import discover
from trainer.data.specs import Tensors
from trainer.diplomacy import board as boards
from trainer.diplomacy import bots, features, legal, orders, position, records
from trainer.diplomacy.position import Position
from trainer.diplomacy.rules import Rules
from trainer.diplomacy.saving import DiplomacyRecorder
from trainer.games import base, scores
from trainer.games.base import State

_FLAGS: Position = {"over": np.False_, "drawn": np.False_}


@gin.configurable
class Diplomacy(base.Game):
  """No-press Diplomacy, scored by squared centres unless someone has more than half of them.

  A state is a batch of `diplomacy.position`s, and observations are the same as those of
  imported games. Builds or disbands beyond a player's quota are dropped, the last rows first, and
  the rule for civil disorder makes up for missing disbands.

  Args:
    map: "standard", "standard_france_austria" or "standard_germany_italy"; or another map of the
      `diplomacy` package, such as "ancmed", which is read from that package.
    years: the longest game, in game years.
    draws_from: the first year, counting from 1, in which survivors can vote for a draw; None for
      never.
  """

  shares = True
  draw_vote = True

  def __init__(
    self, map: str = "standard", years: int = 35, draws_from: int | None = features.DRAWS_FROM
  ):
    config.require(0 < years < 100, "Diplomacy.years", years, "must be from 1 to 99")
    rule = "must be positive, or None"
    config.require(draws_from is None or draws_from > 0, "Diplomacy.draws_from", draws_from, rule)
    self.board = board = boards.load(map)
    self._last_year, self._draws_from = board.first_year + years - 1, draws_from
    self.rules = Rules(board)
    self._opening = position.from_text(board, f"S{board.first_year}M", board.opening) | _FLAGS
    self._shown: tuple[Position, Position] = {}, {}  # The last position named, and its views.
    self.max_moves = years * len(position.PHASES)
    self.total_centers, self.adjacency = int(board.is_center.sum()), board.adjacency
    name, rows = f"Diplomacy ({map})", board.most_units + 1
    super().__init__(name, board.powers, orders.CHOICES, features.fields(board), rows)
    self.metadata = features.metadata(board)

  def reset(self, key: tf.Tensor, count: int) -> State:
    return {name: tf.repeat(tf.constant(v)[None], count, 0) for name, v in self._opening.items()}

  def observe(self, state: State) -> Tensors:
    seen = features.observe(self.board, state, self.rules.table(state), self._draws_from)
    return specs.flatten(seen, specs.OBSERVATION)

  def observe_one(self, state: State, seats: tf.Tensor) -> Tensors:
    maps = features.maps_seen_by(self.board, state, seats)
    return super().observe_one(state, seats) | specs.flatten(maps, specs.OBSERVATION)

  def step(self, state: State, action: tf.Tensor, key: tf.Tensor) -> State:
    table = self.rules.table(state)
    return self._play(state, table.slots, self.rules.chosen(table, action), action)

  def stepper(self, state: State) -> base.Stepper:
    table = self.rules.table(state)
    chosen = self.rules.chooser(table)

    def step(index: tf.Tensor, action: tf.Tensor, key: tf.Tensor) -> State:
      slots = legal.Slots(*(tf.gather(part, index) for part in table.slots))
      return self._play(base.take(state, index), slots, chosen(index, action), action)

    return step

  def _play(
    self, state: State, slots: legal.Slots, order: orders.Order, action: tf.Tensor
  ) -> State:
    after = self.rules.play(state, slots, order)
    # A loaded agent may be shown a game that has outlasted the limit, and so does not end by it.
    late = tf.equal(state["year"], self._last_year) & (after["year"] > self._last_year)
    after |= {name: tf.where(late, state[name], after[name]) for name in ("year", "phase")}
    after["over"] |= late
    voters = features.voters(self.board, state, self._draws_from)
    agreed = tf.reduce_any(voters, 1) & tf.reduce_all(~voters | tf.equal(action[..., -1], 1), 1)
    ended = agreed | state["over"]
    return base.select(ended, state | {"over": ended, "drawn": agreed | state["drawn"]}, after)

  def over(self, state: State) -> tf.Tensor:
    return tf.convert_to_tensor(state["over"])

  def drawn(self, state: State) -> tf.Tensor:
    return tf.convert_to_tensor(state["drawn"])

  def payoff(self, state: State) -> tf.Tensor:
    return scores.square_score(self.centers(state), int(self.board.is_center.sum()))

  def alive(self, state: State) -> tf.Tensor:
    return features.alive(self.board, state)

  def centers(self, state: State, occupied: bool = False) -> tf.Tensor:
    owner = self.rules.occupiers(state["centers"], state["units"]) if occupied else state["centers"]
    return legal.by_seat(self.board, owner)

  def year(self, state: State) -> tf.Tensor:
    return tf.convert_to_tensor(state["year"])

  def is_movement(self, state: State) -> tf.Tensor:
    return legal.in_phase(state, "M")

  def position(self, state: State) -> tf.Tensor:
    pieces = tf.concat([state[name] for name in ("units", "dislodged", "centers")], axis=1)
    salt = np.random.default_rng(0).integers(1 << 46, size=pieces.shape[1])
    return tf.reduce_sum(tf.cast(pieces, tf.int64) * salt, axis=1)

  def near(self, state: State) -> tf.Tensor:
    slots = legal.slots(self.board, state)
    places = tf.one_hot(features.by_row(self.board, slots, slots.place), len(self.board.locations))
    borders = tf.einsum("npul,lm,npvm->npuv", places, tf.cast(self.adjacency, tf.float32), places)
    return (borders > 0) | super().near(state)

  def scripted_players(self) -> dict[str, base.Agent]:
    own = {"dumbbot": bots.DumbBot(self.board), "greedy": bots.GreedyBot(self.board)}
    return super().scripted_players() | own

  def show(self, now: Position, seat: int) -> str:
    lines = [position.phase_name(now)]
    for index, name in enumerate(self.player_names):
      own = position.to_text(self.board, now, index)
      units = [*own["units"], *(f"*{unit}" for unit in own["retreats"])]
      lines.append(f"{name}: {', '.join(units)}; centres {' '.join(own['centers'])}")
    return "\n".join(lines)

  def choice_name(self, now: Position, seat: int, unit: int, choice: int) -> str:
    if unit == self.units - 1:
      return ("play on", "draw")[choice]
    if not all(np.array_equal(now[name], self._shown[0].get(name, ())) for name in now):
      state = {
        name: tf.constant(np.asarray(now[name], v.dtype)[None]) for name, v in self._opening.items()
      }
      self._shown = now, specs.part(base.to_numpy(self.observe(state)), specs.OBSERVATION)
    here, words = (self._shown[1][name][0, seat, unit] for name in ("unit_locations", "words"))
    return orders.to_text(self.board, now, here, orders.Order(*words[choice].tolist())) or "pass"

  def recorder(self) -> base.GameRecorder:
    return DiplomacyRecorder(self.rules)

  def recorded(self, paths: str | Sequence[str]) -> base.Recorded:
    games = (record for path in discover.game_files(paths) for record, _ in records.read(path))
    found = []
    for record in games:
      if record.board is not self.board:
        raise errors.InputError(
          f"{paths} has a game on the map {record.board.name!r}, but Diplomacy.map is "
          f"{self.board.name!r}."
        )
      playable = [now | _FLAGS for now in record.positions if now["year"] <= self._last_year]
      found.append(
        ([{name: now[name] for name in self._opening} for now in playable], record.centers)
      )
    if not any(positions for positions, _ in found):
      raise errors.InputError(f"{paths} holds no position within Diplomacy.years.")
    return base.Recorded.of(found)
