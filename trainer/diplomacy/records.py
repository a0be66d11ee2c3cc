"""Saved games in JSON: a game, a list of games, or a game a line; with or without gzip."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np
from absl import logging

from trainer.data.importers import source
from trainer.data.options import ImportOptions
from trainer.diplomacy import board as boards
from trainer.diplomacy import orders, position
from trainer.diplomacy.position import Position
from trainer.errors import InputError
from trainer.system import files

MAX_GAME_CHARACTERS = 32 << 20
_READ_CHARACTERS = 1 << 18
_UTF8 = ImportOptions()
_BETWEEN = re.compile(r"[\s,\[\]]*")


@dataclasses.dataclass
class GameRecord:
  """One game.

  Attributes:
    board: what it was played on.
    positions: one for each phase.
    given: for each phase, the orders of each seat that sent any, by province.
    centers: [P] how many each player had when the record ends.
    completed: whether the game ended there.
  """

  board: boards.Board
  positions: list[Position]
  given: list[dict[int, dict[int, orders.Order]]]
  centers: np.ndarray
  completed: bool

  @property
  def solo(self) -> bool:
    return bool(self.centers.max() > self.board.most_units)


def read(
  path: str, start: int = 0, options: ImportOptions = _UTF8
) -> Iterator[tuple[GameRecord, float]]:
  """Yields a file's games from number `start` on, each with the fraction of the file read."""
  with _open(path, options) as (stream, raw):
    for number, game in enumerate(_objects(stream, path)):
      if number >= start:
        yield parse(game, f"{path}: game {number + 1}"), raw.tell() / files.size(path)


def saved_games(path: str) -> Iterator[Any]:
  """Yields a file's games as they were saved."""
  with _open(path, _UTF8) as (stream, _):
    yield from _objects(stream, path)


@contextlib.contextmanager
def _open(path: str, options: ImportOptions) -> Iterator[tuple[IO[str], IO[bytes]]]:
  with files.explained(path), files.reader(path) as raw, source.decoded(raw, path, options) as text:
    yield text, raw


def _objects(stream: IO[str], path: str) -> Iterator[Any]:
  """The values of a stream of JSON, or of a list, holding little more than one at a time."""
  text, count, ended = "", 0, False
  while (text := _BETWEEN.sub("", text, count=1)) or not ended:
    try:
      value, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError) as error:
      where = f"{path}: game {count + 1}"
      if ended:
        raise InputError(f"{where} is not valid JSON: {error}. Fix it or restore it.") from None
      if len(text) >= MAX_GAME_CHARACTERS:
        raise InputError(
          f"{where} is over the limit of {MAX_GAME_CHARACTERS >> 20} MiB for one game, or is not "
          "valid JSON. Save many games as a list, or one to a line."
        ) from None
      more = stream.read(min(max(len(text), _READ_CHARACTERS), MAX_GAME_CHARACTERS - len(text)))
      text, ended = text + more, not more
    else:
      text, count = text[end:], count + 1
      yield value


def parse(game: Any, where: str) -> GameRecord:
  """One saved game. Messages call it `where`."""
  try:
    board = boards.load(str(game.get("map", "standard")))
    record = GameRecord(board, [], [], np.zeros(len(board.powers), np.int32), completed=False)
    phases, unread = game["phases"], []
    for phase in phases:
      if phase["name"] == "COMPLETED":
        record.completed = True
        break
      unread += _add_phase(record, phase)
    if unread:
      logging.warning(
        "%s has %d order(s) that cannot be read, such as %r. Those units count as given none.",
        *(where, len(unread), unread[0]),
      )
    for power, centers in phases[-1]["state"]["centers"].items() if phases else ():
      if centers:
        record.centers[position.seat_of(board, power)] = len(centers)
    return record
  except (AttributeError, LookupError, TypeError, ValueError, InputError) as error:
    cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
    raise InputError(f"{where} cannot be read as a game of Diplomacy: {cause}.") from None


def _add_phase(record: GameRecord, phase: Mapping[str, Any]) -> list[str]:
  """Returns the orders that could not be read."""
  board, unread = record.board, []
  now = position.from_text(board, phase["name"], phase["state"])
  if record.completed or _most(now["centers"]) > board.most_units:
    record.completed = True  # Some records go on after a win.
    return []
  if _most(np.concatenate([now["units"], now["dislodged"]]) // 2) > board.most_units:
    raise ValueError(f"a power has over {board.most_units} units in {phase['name']}")
  if record.positions:
    before = record.positions[-1]
    given = {at: order for own in record.given[-1].values() for at, order in own.items()}
    located = {at: given[p] for at, p in enumerate(board.province) if p in given}
    now = orders.with_history(now, before, located)
  record.positions.append(now)
  record.given.append({})
  for power, texts in (phase.get("orders") or {}).items():
    if isinstance(texts, str):
      raise ValueError(f"the orders of {power} in {phase['name']} are not a list")
    if texts:
      found = [(text, orders.from_text(board, now, text)) for text in texts]
      record.given[-1][position.seat_of(board, power)] = dict(pair for _, pair in found if pair)
      unread += [text for text, pair in found if not pair and text.upper() not in ("", "WAIVE")]
  return unread


def _most(seats: np.ndarray) -> int:
  """How often the commonest seat comes up."""
  return int(np.bincount(seats[seats >= 0]).max(initial=0))
