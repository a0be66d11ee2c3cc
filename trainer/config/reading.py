"""Reads Gin files and parameters into statements, without importing what they name."""

import dataclasses
import os
import pathlib
import re
import tokenize
from collections.abc import Iterator, Sequence
from typing import Any

from absl import logging
from gin import config_parser

from trainer.config.values import Macro, Reference, did_you_mean, scoped
from trainer.errors import InputError, refuse_credentials
from trainer.system import shipped

FORMAT_VERSION = 1
FORMAT_COMMENT = "# Lockstep configuration, format "
MODULES_COMMENT = "# Also import from: "
PARAMETER = "--gin_param"
_MAX_BYTES = 4 << 20
# Settings that are gone. Stored configurations still list them.
RETIRED = frozenset({"Gym.vectorize", "Run.serial_jit", "VectorModel.convolutions"})

_STRING = "|".join(
  [rf"{q * 3}(?:\\[\s\S]|[^\\])*?{q * 3}" for q in "'\""]
  + [rf"{q}(?:\\[\s\S]|[^\\\n{q}])*{q}" for q in "'\""]
)
_UNTIDY = re.compile(
  rf"(?P<string>{_STRING})"
  r"|(?P<nothing>#[^\n]*|[\ufeff\u200b-\u200f\u2060\x1a]|(?<=\\)[^\S\n]+$)"
  r"|[^\S\n\t ]",
  re.MULTILINE,
)
# Patterns for a line that does not parse, with its strings emptied. The first match gives the hint.
_HINTS = (
  (r"[\u2018-\u201f\u00ab\u00bb\u00b4`]", "Replace the curly quotes with straight ones."),
  (r"[\u2010-\u2015\u2212]", "Replace the typographic dash with a plain '-'."),
  (r"[\x00-\x08\x0e-\x1f]", "Remove the control characters, such as a terminal's colour codes."),
  (r"^(<{7}|={7}|>{7})", "The file holds an unresolved merge conflict."),
  (r"^(//|;)", "A comment starts with '#'."),
  (r"^include\b", "Put the path in quotes: include 'gin/base.gin'."),
  (r"^(import|from)\b", "Name one module, without quotes or '.py': import my_module."),
  (r"['\"]", "A quote is not closed."),
  (r"^[\w./]+\s*(:|\s[^=]*$|$)", "Write a binding as Name.parameter = value."),
  (r"=$", "The value is missing."),
  (r";$", "Remove the ';'."),
  (r"[=,:(\[]\s*(true|TRUE|false|FALSE|yes|no|on|off)\s*($|[,)\]}])", "Write True or False."),
  (r"[=,:(\[]\s*(null|NULL|none|NONE|nil)\s*($|[,)\]}])", "Write None."),
  (r"=\s*-?inf$", "Write infinity as 1e999."),
  (r"=\s*@[\w./]+\(.+\)", "A reference takes no arguments; bind them as Name.parameter = value."),
  (r"=\s*-?\d[^(\[]*,", "Write a number as 1000.5, and several in brackets: (64, 64)."),
  (r"=\s*0\d+$", "Remove the leading zero."),
  (r"=\s*[%\d][\w.]*\s*[-+*/]+\s*[%\d]", "Gin does no arithmetic; write the result."),
  (r"=\s*[^(\[{]*,$", "Remove the ',' at the end."),
)


@dataclasses.dataclass(frozen=True)
class Binding:
  """`scope/name.parameter = value`. A macro's definition has no parameter."""

  scope: str
  name: str
  parameter: str
  value: Any
  source: str
  line: int

  @property
  def key(self) -> str:
    return scoped(self.scope, self.name) + (f".{self.parameter}" if self.parameter else "")

  @property
  def place(self) -> str:
    return _place(self.source, self.line)


@dataclasses.dataclass
class Statements:
  """Everything that was read, in order.

  Attributes:
    bindings: all of them, the overridden ones too.
    imports: where each module is first imported.
    folders: where to look for those modules.
    texts: the path and text of each file that has been asked for, here or by an earlier reading.
  """

  texts: dict[str, list[str]]
  bindings: list[Binding] = dataclasses.field(default_factory=list)
  imports: dict[str, str] = dataclasses.field(default_factory=dict)
  folders: list[str] = dataclasses.field(default_factory=list)

  @property
  def macros(self) -> dict[str, Any]:
    return {b.key: b.value for b in self.bindings if not b.parameter}


def read(files: Sequence[str], params: Sequence[str], texts: dict[str, list[str]]) -> Statements:
  """Parses the files with their includes, then the parameters."""
  statements = Statements(texts, folders=[os.getcwd()])
  for name in files:
    _add_file(statements, name, "--gin_file", ())
  for param in params:
    _add_text(statements, _tidy(param), PARAMETER, ())
  return statements


def _place(source: str, line: int) -> str:
  return source if source == PARAMETER else f"{source}, line {line}"


def _find(name: str, place: str, includer: pathlib.Path | None) -> pathlib.Path:
  beside = [includer.parent, includer.parent.parent] if includer else []
  roots = [pathlib.Path(), *beside, shipped.ROOT]
  paths = [root / os.path.expanduser(name) for root in roots]
  for path in paths:
    if os.path.isfile(path):
      return path
  if os.path.exists(paths[0]):
    raise InputError(f"{place}: '{name}' is not a regular file. Name a .gin file.")
  folder, base = os.path.split(name)
  near = {p.name for path in paths if os.path.isdir(path.parent) for p in path.parent.glob("*.gin")}
  hint = did_you_mean(base, near) or f" Relative paths start from {os.getcwd()}."
  raise InputError(f"{place}: there is no Gin file '{base}' in '{folder or '.'}'.{hint}")


def _add_file(
  statements: Statements, name: str, place: str, trail: tuple[pathlib.Path, ...]
) -> None:
  includer = trail[-1] if trail else None
  if (request := f"{name} from {includer}") not in statements.texts:
    found = _find(name, place, includer)
    statements.texts[request] = [str(found), _decode(found)]
  path, text = pathlib.Path(statements.texts[request][0]), statements.texts[request][1]
  real = path.resolve()
  if real in trail:
    circle = " -> ".join(p.name for p in (*trail, real))
    raise InputError(f"{path}: Gin files include each other in a circle: {circle}.")
  version = re.match(re.escape(FORMAT_COMMENT) + r"(\d+)", text)
  if version and int(version[1]) > FORMAT_VERSION:
    raise InputError(f"{path} has format {version[1]}, from a newer Lockstep. Upgrade to read it.")
  statements.folders.append(str(real.parent))
  statements.folders += re.findall(f"^{MODULES_COMMENT}([^\r\n]+)", text, re.MULTILINE)
  _add_text(statements, _tidy(text), str(path), (*trail, real))


def _decode(path: pathlib.Path) -> str:
  try:
    if path.stat().st_size > _MAX_BYTES:
      raise InputError(f"{path} is larger than {_MAX_BYTES >> 20} MiB, the limit for a Gin file.")
    text = path.read_bytes().decode("utf-8-sig")
  except OSError as error:
    raise InputError(f"{path} cannot be read: {error.strerror}.") from None
  except UnicodeDecodeError as error:
    place = _place(str(path), error.object.count(b"\n", 0, error.start) + 1)
    raise InputError(f"{place}: the text is not UTF-8. Save the file as UTF-8.") from None
  if "\0" in text:
    raise InputError(f"{path} is not a text file. Save the Gin file as plain UTF-8 text.")
  return text


def _tidy(text: str) -> str:
  """Drops comments and invisible characters, and makes spaces plain. Strings stay as they are."""
  text = re.sub(r"\r*\n|\r", "\n", text) + "\n"
  return _UNTIDY.sub(lambda m: m["string"] or ("" if m["nothing"] else " "), text)


def _add_text(
  statements: Statements, text: str, source: str, trail: tuple[pathlib.Path, ...]
) -> None:
  refuse_credentials(text, f"{source}: a URL")  # Bindings are logged and saved.
  for statement in _parse(text, source):
    line = statement.location.line_num
    place = _place(source, line)
    if isinstance(statement, config_parser.BindingStatement):
      scope, name, parameter, value, _ = statement
      if (setting := f"{name}.{parameter}") in RETIRED:
        logging.log_first_n(logging.INFO, "%s (%s) is no longer a setting.", 1, setting, place)
      else:
        statements.bindings.append(Binding(scope, name, parameter, value, source, line))
    elif isinstance(statement, config_parser.IncludeStatement):
      _add_file(statements, statement.filename, place, trail)
    elif isinstance(statement, config_parser.ImportStatement):
      if statement.module.startswith("__gin__"):
        raise InputError(
          f"{place}: dynamic registration is not supported. Remove this line, and decorate your"
          " functions and classes with @gin.configurable."
        )
      statements.imports.setdefault(statement.module, place)


class _Unresolved(config_parser.ParserDelegate):
  def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> Reference:
    scope, _, name = scoped_configurable_name.rpartition("/")
    return Reference(scope, name, evaluate)

  def macro(self, macro_name: str) -> Macro:
    return Macro(macro_name)


def _parse(text: str, source: str) -> Iterator[Any]:
  first = 1
  # Gin's parser takes a minus before a macro or a reference, and drops it.
  bare = re.sub(_STRING, lambda found: "\n" * found[0].count("\n"), text)
  if minus := re.search(r"-\s*[%@]", bare):
    place = _place(source, bare.count("\n", 0, minus.start()) + 1)
    raise InputError(f"{place}: Gin does no arithmetic, so it cannot negate that. Write the value.")
  try:
    parser = config_parser.ConfigParser(text, _Unresolved())
    for statement in parser:
      yield statement
      first = parser.current_token.start[0]
  except (SyntaxError, tokenize.TokenError, TypeError, RecursionError) as error:
    raise InputError(_explain(error, text.split("\n"), first, source)) from None


def _explain(error: Exception, lines: list[str], first: int, source: str) -> str:
  """Words a failure to parse the first statement at or after line `first`."""
  while first < len(lines) and not lines[first - 1].strip():
    first += 1
  at = min(getattr(error, "lineno", None) or first, len(lines))
  before = re.sub(_STRING, "", "\n".join(lines[first - 1 : at - 1]))
  inside = sum(map(before.count, "([{")) > sum(map(before.count, ")]}"))
  if isinstance(error, IndentationError):
    hint = "Its indentation matches no line above it."
  elif isinstance(error, RecursionError):
    hint = "Its brackets are nested too deeply."
  elif isinstance(error, tokenize.TokenError) or (
    inside and re.match(r"[\w./]+ *=", lines[at - 1])
  ):
    at, hint = first, "A bracket or quote is not closed."
  else:
    hint = _hint(lines[at - 1].strip(), inside, source)
  shown = lines[at - 1].strip()[:200]
  within = f" in `{lines[first - 1].strip()[:80]}`" if inside and at != first else ""
  return f"{_place(source, at)}: cannot read `{shown}`{within}. {hint}"


def _hint(line: str, inside_brackets: bool, source: str) -> str:
  bare = ("x = [" if inside_brackets else "") + re.sub(_STRING, "()", line)
  for pattern, hint in _HINTS:
    if re.search(pattern, bare):
      return hint
  key, _, value = (part.strip() for part in line.partition("="))
  if re.fullmatch(r"[\w./]+", key) and re.match(r"[^@%(\[{'\"=]", value):
    fixed = f"{key} = {value!r}"
    fixed = f'{PARAMETER}="{fixed}"' if source == PARAMETER else fixed
    reference = f" For a configurable, write @{value}." if value.isidentifier() else ""
    return f"Text needs quotes: {fixed}.{reference}"
  return "Write Name.parameter = value, with text in quotes and commas between items."
