"""Orders as text for saved positions, around an agent that always takes a row's second option."""

import json

import numpy as np
import pytest

from tests.fixtures import diplomacy_games
from trainer import errors
from trainer.agent import Agent
from trainer.data.specs import Spec
from trainer.diplomacy import board, features, position, records
from trainer.diplomacy.agent import OrdersAgent
from trainer.run import loading

STATE = {
  "name": "F1902M",
  "units": {"FRANCE": ["A PAR", "F SPA/NC"], "ITALY": ["A ROM"]},
  "centers": {"FRANCE": ["PAR", "BRE", "SPA"], "ITALY": ["ROM"]},
}
PHASE = {"name": "F1902M", "state": STATE}


class Second(Agent):
  def choose(self, observation, info, action_mask, key, sample):
    self.observation, self.info = observation, info
    return np.ones(18, np.int32)


@pytest.fixture(scope="module")
def inner():
  return Second()


@pytest.fixture(scope="module")
def agent(inner):
  return OrdersAgent(inner, {"map": "standard"})


@pytest.mark.parametrize(
  "given", [STATE, PHASE, {"phases": [PHASE]}, json.dumps(PHASE), json.dumps(PHASE).lower()]
)
def test_each_form_of_a_position_gives_orders(agent, given):
  assert agent.act(given, {"power": "France"}) == ["A PAR - BRE", "F SPA/NC - GAS"]


def test_all_powers_builds_and_retreats(agent):
  found = agent.act(STATE | {"name": "W1902A"})
  assert len(found) == 7 and {p: o for p, o in found.items() if o} == {"FRANCE": ["A BRE B"]}
  driven = {"units": {"ITALY": ["*A ROM"]}, "retreats": {"ITALY": {"A ROM": ["NAP"]}}}
  assert agent.act(STATE | driven | {"name": "F1902R"}, {"power": "ITALY"}) == ["A ROM R NAP"]


def test_a_saved_game_is_played_from_its_last_phase_with_its_history(agent, inner):
  game = next(records.saved_games(str(diplomacy_games.PATH)))
  agent.act(game | {"phases": game["phases"][:2]}, {"power": "TURKEY"})
  now = {name: value[0] for name, value in inner.info["position"].items()}
  assert position.phase_name(now) == game["phases"][1]["name"] and inner.observation["seat"] == 6
  assert (now["last_units"] >= 0).sum() == 22


def test_a_game_for_two_may_be_saved_as_on_the_standard_map(inner):
  agent = OrdersAgent(inner, {"map": "standard_france_austria"})
  state = {"units": {"FRANCE": ["A PAR"], "ITALY": []}, "centers": {"FRANCE": ["PAR"], "ITALY": []}}
  game = {"map": "standard", "phases": [{"name": "S1901M", "state": state}]}
  assert agent.act(game) == {"AUSTRIA": [], "FRANCE": ["A PAR - BRE"]}
  with pytest.raises(errors.InputError, match="ITALY"):
    agent.act(STATE)


def test_any_loaded_agent_of_diplomacy_takes_positions_and_no_other_does(inner):
  ours = Spec({}, metadata=features.metadata(board.load("standard")))
  assert isinstance(loading._with_notation(inner, ours), OrdersAgent)
  assert loading._with_notation(inner, Spec({}, metadata={"map": "warehouse"})) is inner


def test_observations_pass_through_and_a_bare_power_is_refused(agent):
  assert agent.act({"observation/words": 0}).tolist() == [1] * 18
  with pytest.raises(errors.InputError, match="power"):
    agent.act(STATE, "FRANCE")


@pytest.mark.parametrize(
  "given, power, named",
  [
    (STATE, "SPAIN", "SPAIN"),
    ("{", "FRANCE", "JSON"),
    (object(), "FRANCE", "get_state"),
    ({"units": {}, "centers": {}}, "FRANCE", "name"),
    (STATE | {"units": {"FRANCE": ["A XYZ"]}}, "FRANCE", "XYZ"),
    ({"phase": "SPRING 1901 MOVEMENT", "powers": {}}, "FRANCE", "get_state"),
    (STATE | {"units": {"FRANCE": ["F SPA"]}}, "FRANCE", "F SPA/NC or F SPA/SC"),
    (STATE | {"units": {"FRANCE": ["F PAR"]}}, "FRANCE", "F PAR"),
    (STATE | {"units": {"FRANCE": ["A NTH"]}}, "FRANCE", "A NTH"),
    (STATE | {"units": {"FRANCE": ["A SPA"], "ITALY": ["F SPA/SC"]}}, "FRANCE", "F SPA/SC"),
    (STATE | {"centers": {"FRANCE": ["BUR"]}}, "FRANCE", "BUR"),
    (STATE | {"centers": {"FRANCE": ["SPA"], "ITALY": ["SPA/SC"]}}, "FRANCE", "SPA/SC"),
    (STATE | {"name": "F1902R", "units": {"FRANCE": ["*A PAR"]}}, "FRANCE", "retreats"),
    (STATE | {"name": "COMPLETED"}, "FRANCE", "phases"),
    ({"map": "standard_france_austria", "phases": []}, "FRANCE", r"Diplomacy\.map"),
  ],
)
def test_refusals_name_the_cause(agent, given, power, named):
  with pytest.raises(errors.InputError, match=named):
    agent.act(given, {"power": power})
