"""The search itself: B trees in arrays of fixed shape, grown by one node a simulation.

Slot 0 is the root and simulation i fills slot i + 1 of every tree, so nothing is allocated. Arrays
are [S, B, ...], which makes each new node one contiguous write.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from trainer.search.tree.models import Model, Node
from trainer.search.tree.players import Perspectives
from trainer.search.tree.rules import ILLEGAL, Edges, GumbelSearch, Rule, Uniform

_FAR = 1e30


class Tree(NamedTuple):
  """B trees of S = simulations + 1 nodes. A child's slot is 0 until its edge has been taken.

  Attributes:
    root_children: [B, K * A] the slots of the root's children, for each of K chance outcomes.
    children: [S, B, K * A'] those of the other nodes. The first row means nothing.
    logits: [S, B, A'] their priors; likewise.
    visits: [S, B] how many returns each node has seen, its own value being the first.
    total: [S, B] their sum.
    value: [S, B] the model's value.
    reward: [S, B] of the edge into the node.
    discount: [S, B] of that edge.
    low: [B] the least return through any edge.
    high: [B] the greatest.
  """

  root_children: tf.Tensor
  children: tf.Tensor
  logits: tf.Tensor
  visits: tf.Tensor
  total: tf.Tensor
  value: tf.Tensor
  reward: tf.Tensor
  discount: tf.Tensor
  low: tf.Tensor
  high: tf.Tensor


class Result(NamedTuple):
  """What B searches found. No gradient flows through it.

  Attributes:
    action: [B, ...] the one to take.
    choice: [B] its number among the root's A choices.
    policy: [B, A] the improved policy, a target for the prior.
    value: [B] the mean of the root's own value and every simulation's return.
    visits: [B, A] of each choice.
    q: [B, A] each choice's mean return; 0 if it has no visits.
    tree: all of the rest.
    values: [B, P] if nodes have `values`: their mean below each visited choice, weighted by
      `policy`. Otherwise it is empty.
  """

  action: tf.Tensor
  choice: tf.Tensor
  policy: tf.Tensor
  value: tf.Tensor
  visits: tf.Tensor
  q: tf.Tensor
  tree: Tree
  values: Any = ()


class _Path(NamedTuple):
  """A way down each tree. The return of a slot on it is `rewards + scale * (value of its end)`.

  Keeping these on the way down spares a second loop back up, and divides by no discount.

  Attributes:
    on: [S, B] 1 for the slots on the path, else 0.
    rewards: [S, B] the discounted rewards from each of them to the end.
    scale: [S, B] the product of the discounts from each of them to the end.
  """

  on: tf.Tensor
  rewards: tf.Tensor
  scale: tf.Tensor

  def extended(self, new: tf.Tensor, reward: tf.Tensor, discount: tf.Tensor) -> "_Path":
    """With the slots flagged in [S, B] `new`, reached with a [B] reward and discount."""
    here = tf.cast(new, tf.float32)
    return _Path(self.on + here, self.rewards + self.scale * reward, self.scale * discount + here)


@tf.autograph.experimental.do_not_convert
def search(
  root: Node,
  model: Model,
  rule: Rule | None = None,
  key: tf.Tensor | Uniform | None = None,
  temperature: tf.Tensor | float = 1.0,
  outcomes: int = 1,
  compile: Callable[..., Any] | None = None,
) -> Result:
  """Searches from B roots at once. Call it inside a `tf.function`, best with `jit_compile=True`.

  Args:
    root: where to start. B may be unknown when tracing; other sizes may not.
    model: called on all B trees once a simulation, and once beforehand for its shapes. It is
      traced without AutoGraph.
    rule: a `GumbelSearch`, which is the default, or a `PUCTSearch`.
    key: an int32[2] seed for the rule's noise, or a function from a shape to [B, *shape] uniform
      draws. With None there is no noise, and the best action is taken.
    temperature: with `PUCTSearch` and a key, actions are sampled by visits ^ (1 / temperature).
    outcomes: K, for a model that samples chance. A choice leads to K samples, which its visits take
      in turn, and is worth their mean (sparse sampling, Kearns et al. 2002).
    compile: for a model that XLA cannot compile, a wrapper that compiles the way down the trees.
  """
  rule, root = rule or GumbelSearch(), _checked(root, "root")
  sampled, rows = root.actions is not None, tf.range(tf.shape(root.value)[0])
  uniform = key if key is None or callable(key) else draws(key, tf.size(rows))
  simulations = rule.budget(root.logits.shape[1], sampled)
  root_logits = tf.transpose(root.logits)
  plan = rule.plan(root_logits, sampled, uniform)
  slots = tf.range(simulations + 1)[:, None]

  def probe() -> Node:
    return _checked(model(root.state, _action(root, _best(root_logits)), slots[0, 0]).node, "model")

  if compile and not tf.executing_eagerly():  # A graph would keep a call of Python, and run it.
    like = tf.function(probe, autograph=False).get_concrete_function().structured_outputs
  else:
    like = probe()
  if sampled != (like.actions is not None):
    raise ValueError("Either the root and the model's nodes all have `actions`, or none has.")

  width = like.logits.shape[1]

  def table(x: tf.Tensor | tf.TensorSpec) -> tf.Tensor:
    return tf.zeros([simulations + 1, tf.size(rows), *x.shape[1:]], x.dtype)

  def started(x: tf.Tensor) -> tf.Tensor:
    return _write(table(x), 0, x)

  def select(index: tf.Tensor, tree: Tree) -> tuple[Any, ...]:
    edges = _edge_reader(tree)(tree.root_children, root_logits, root.value)
    scores, handed = rule.at_root(edges, plan, index)
    first = _branch(edges, _best(scores), outcomes)
    return first, *_descend(tree, rule, first, handed, outcomes, root.mover is not None)

  select = compile(select) if compile else select

  def simulate(index: tf.Tensor, tree: Tree, states: Any, actions: Any, whose: Any) -> Any:
    first, parent, branch, path = select(index, tree)
    # The root may be wider than the others, so its choices are kept apart from theirs.
    at_root, inner = tf.equal(parent, 0), tf.minimum(branch, outcomes * width - 1)
    root_choice = first % root.logits.shape[1]
    action = tf.where(at_root, root_choice, inner % width)
    if sampled:
      below = tf.gather(_read(actions, rows, parent), inner % width, batch_dims=1)
      flags = at_root[(..., *[None] * (below.shape.rank - 1))]
      action = tf.where(flags, _action(root, root_choice), below)
    state = tf.nest.map_structure(lambda x: _read(x, rows, parent), states)
    node, reward, discount = model(state, action, index)
    node, slot = _checked(node, "model"), index + 1
    reward, discount = (
      tf.cast(x, tf.float32) + tf.zeros_like(root.value) for x in (reward, discount)
    )
    new, taken = tf.equal(slots, slot), at_root & _flags(first, tree.root_children)
    tree = tree._replace(
      root_children=tf.where(taken, slot, tree.root_children),
      children=tf.tensor_scatter_nd_update(
        tree.children, tf.stack([parent, rows, inner], axis=1), tf.fill(tf.shape(rows), slot)
      ),
      logits=_write(tree.logits, slot, node.logits),
      value=tf.where(new, node.value, tree.value),
      reward=tf.where(new, reward, tree.reward),
      discount=tf.where(new, discount, tree.discount),
    )
    if whose:
      whose = whose.added(new, node, _read(whose.mover, rows, parent), root_choice)
    value = whose.seen(node.values) if whose else node.value
    tree = _back_up(tree, path.extended(new, reward, discount), value, slots)
    states = tf.nest.map_structure(lambda x, y: _write(x, slot, y), states, node.state)
    return slot, tree, states, _write(actions, slot, node.actions) if sampled else actions, whose

  empty = Tree(
    root_children=tf.zeros_like(tf.tile(root_logits, [outcomes, 1]), tf.int32),
    children=table(tf.TensorSpec([None, outcomes * width], tf.int32)),
    logits=table(like.logits),
    visits=started(tf.ones_like(root.value)),
    total=started(root.value),
    value=started(root.value),
    reward=table(root.value),
    discount=table(root.value),
    low=tf.zeros_like(root.value) + _FAR,
    high=tf.zeros_like(root.value) - _FAR,
  )
  states = tf.nest.map_structure(started, root.state)
  whose: Any = () if root.mover is None else Perspectives.of(root, slots)
  start = tf.constant(0), empty, states, table(like.actions) if sampled else (), whose
  _, tree, _, _, whose = _loop(lambda index, *_: index < simulations, simulate, start)
  edges = _edge_reader(tree)(tree.root_children, root_logits, root.value)
  scores, policy = rule.conclude(edges, plan, temperature)
  choice, value = _best(scores), tree.total[0] / tree.visits[0]
  policy, visits, q = map(tf.transpose, [policy, edges.visits, edges.q])
  tree = tree._replace(root_children=tf.transpose(tree.root_children))
  values = whose.expected(policy, visits) if whose else ()
  result = Result(_action(root, choice), choice, policy, value, visits, q, tree, values)
  return tf.nest.map_structure(tf.stop_gradient, result)


def _descend(
  tree: Tree, rule: Rule, branch: tf.Tensor, handed: tf.Tensor, outcomes: int, has_movers: bool
) -> tuple[tf.Tensor, tf.Tensor, _Path]:
  """Follows the root's [B] branch to one not yet taken. Returns its node, number and path."""
  edges, slots = _edge_reader(tree), tf.range(tree.total.shape[0])[:, None]
  rows = tf.range(tf.size(branch))

  def step(node: Any, branch: Any, child: Any, handed: Any, path: _Path) -> tuple[Any, ...]:
    going = child > 0
    node = tf.where(going, child, node)
    read = functools.partial(_read, rows=rows, slot=node)
    reward, discount = tf.where(going, read(tree.reward), 0.0), read(tree.discount)
    new = going & tf.equal(slots, node)
    path = path.extended(new, reward, tf.where(going, discount, 1.0))
    children = tf.transpose(read(tree.children))
    here = edges(children, tf.transpose(read(tree.logits)), read(tree.value))
    # One player's estimate says nothing of another's, unless they are opposites.
    handed = here.value if has_movers else tf.where(discount < 0, -handed, handed)
    scores, handed = rule.below_root(here, handed)
    best = _branch(here, _best(scores), outcomes)
    child = tf.where(going, _child(children, best), 0)
    return node, tf.where(going, best, branch), child, handed, path

  root = tf.zeros_like(tree.total) + tf.cast(tf.equal(slots, 0), tf.float32)
  child = _child(tree.root_children, branch)
  start = tf.zeros_like(rows), branch, child, handed, _Path(root, tf.zeros_like(root), root)
  # By this name the runtime knows a function that searches, and chooses XLA's options for it.
  node, branch, *_, path = _loop(
    lambda *now: tf.reduce_any(now[2] > 0), step, start, "tree_descent"
  )
  return node, branch, path


def _branch(edges: Edges, choice: tf.Tensor, outcomes: int) -> tf.Tensor:
  """The [B] place among a node's children of a choice, and of the outcome whose turn it is."""
  if outcomes == 1:
    return choice
  visits = _child(tf.cast(edges.visits, tf.int32), choice)
  return visits % outcomes * edges.visits.shape[0] + choice


def _back_up(tree: Tree, path: _Path, value: tf.Tensor, slots: tf.Tensor) -> Tree:
  """Adds a return to every node on a path, whose end has this [B] or [S, B] value."""
  returns = path.rewards + path.scale * value
  through, counts = tree.reward + tree.discount * returns, (path.on > 0) & (slots > 0)
  return tree._replace(
    visits=tree.visits + path.on,
    total=tree.total + returns,
    low=tf.minimum(tree.low, tf.reduce_min(tf.where(counts, through, _FAR), axis=0)),
    high=tf.maximum(tree.high, tf.reduce_max(tf.where(counts, through, -_FAR), axis=0)),
  )


def _edge_reader(tree: Tree) -> Callable[..., Edges]:
  """A function from a node's [K * A, B] children, [A, B] logits and [B] value, to its edges."""
  means = tree.reward + tree.discount * tree.total / tf.maximum(tree.visits, 1.0)
  rows = tf.range(tf.size(tree.low))

  def edges(children: tf.Tensor, logits: tf.Tensor, value: tf.Tensor) -> Edges:
    # An edge not yet taken reads slot 0, whose reward and discount are 0.
    visits = tf.where(children > 0, _read(tree.visits, rows, children), 0.0)
    q = _read(means, rows, children)
    if (outcomes := children.shape[0] // logits.shape[0]) > 1:
      visits, total = (tf.add_n(tf.split(x, outcomes)) for x in (visits, visits * q))
      q = total / tf.maximum(visits, 1.0)
    return Edges(logits, visits, q, value, tree.low, tree.high)

  return edges


def _checked(node: Node, source: str) -> Node:
  """In float32, with the legal flags folded into logits whose largest is 0."""
  value, logits = tf.cast(node.value, tf.float32), tf.cast(node.logits, tf.float32)
  if value.shape.rank != 1 or logits.shape.rank != 2 or not logits.shape[1]:
    raise ValueError(
      f"The {source} must give a value of shape [B] and logits of shape [B, A] with A known, not "
      f"{value.shape} and {logits.shape}."
    )
  if node.legal is not None:
    logits = tf.where(tf.cast(node.legal, tf.bool), logits, ILLEGAL)
  shifted = logits - tf.reduce_max(logits, axis=1, keepdims=True)
  state = tf.nest.map_structure(tf.convert_to_tensor, node.state)
  logits = tf.where(logits > ILLEGAL, shifted, ILLEGAL)
  return node._replace(state=state, value=value, logits=logits, legal=None)


def _action(node: Node, choice: tf.Tensor) -> tf.Tensor:
  return choice if node.actions is None else tf.gather(node.actions, choice, batch_dims=1)


def _best(scores: tf.Tensor) -> tf.Tensor:
  return tf.argmax(scores, axis=0, output_type=tf.int32)


def _flags(choice: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
  """[B] -> [A, B]."""
  return tf.equal(tf.range(like.shape[0])[:, None], choice)


def _child(children: tf.Tensor, choice: tf.Tensor) -> tf.Tensor:
  return tf.reduce_max(tf.where(_flags(choice, children), children, 0), axis=0)


def _read(table: tf.Tensor, rows: tf.Tensor, slot: tf.Tensor) -> tf.Tensor:
  """`table[slot, rows]` of an [S, B, ...] table."""
  return tf.gather(tf.reshape(table, [-1, *table.shape[2:]]), slot * tf.shape(table)[1] + rows)


def _write(table: tf.Tensor, slot: Any, value: tf.Tensor) -> tf.Tensor:
  return tf.tensor_scatter_nd_update(table, tf.reshape(slot, [1, 1]), value[None])


def _loop(condition: Any, body: Any, start: tuple[Any, ...], name: str | None = None) -> Any:
  """A `tf.while_loop` whose values keep their first shapes, whatever a callback forgets."""

  def same_shapes(*values: Any) -> Any:
    return tf.nest.map_structure(lambda x, y: tf.ensure_shape(x, y.shape), body(*values), start)

  return tf.while_loop(condition, same_shapes, start, parallel_iterations=1, name=name)


def draws(key: tf.Tensor, size: tf.Tensor | int) -> Uniform:
  """A function from a shape to new [size, *shape] samples from [0, 1), derived from a key."""
  streams = itertools.count(1)

  def uniform(shape: Sequence[int]) -> tf.Tensor:
    seed = tf.bitwise.bitwise_xor(tf.cast(key, tf.int32), [next(streams) << 20, 0])
    return tf.random.stateless_uniform([size, *shape], seed, alg="philox")

  return uniform
