"""The user's Jinja templates, field paths and Python expressions, and the locations that errors in them name.

Each is checked when the pipeline is read, and evaluated on rows. Templates run in Jinja's sandbox, and
a row's text is only ever a value in one, never its source.
"""

from __future__ import annotations

import ast
import builtins
import difflib
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.sandbox import SandboxedEnvironment

from mrtree.errors import CallError, UsageError
from mrtree.text import printable

KeyPath = tuple[str | int, ...]


@dataclass(frozen=True)
class ConfigLocation:
    """Where a setting stands in a pipeline. `location / "key"` is the location of a setting below it."""

    file: str = ""  # none in the Python form
    lines: Mapping[KeyPath, int] = field(default_factory=dict)
    path: KeyPath = ()
    owner: str = ""  # such as "operation 'classify'", which stands for the start of the path
    owned: int = 0

    def __truediv__(self, part: str | int) -> ConfigLocation:
        return replace(self, path=(*self.path, part))

    def named(self, owner: str) -> ConfigLocation:
        """Return this location under a name that messages use in place of its path."""
        return replace(self, owner=owner, owned=len(self.path))

    def __str__(self) -> str:
        starts = (self.path[:end] for end in range(len(self.path), 0, -1))
        line = next((f":{self.lines[start]}" for start in starts if start in self.lines), "")
        keys = "".join(
            f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.path[self.owned :]
        )
        setting = ", ".join(filter(None, [self.owner, keys.removeprefix(".")]))
        return ": ".join(filter(None, [self.file + line, setting]))

    def message(self, message: str) -> str:
        """Return a message that starts with this location."""
        return printable(": ".join(filter(None, [str(self), message])))

    def error(self, message: str) -> UsageError:
        """Return the error for a mistake at this location."""
        return UsageError(self.message(message))


def suggestion(wrong: object, known: Iterable[str]) -> str:
    """Return the end of a message about an unknown name: the closest known name, or all of them."""
    names = list(known)
    if close := difflib.get_close_matches(str(wrong), names, 1):
        return f"did you mean {close[0]!r}?"
    return f"there are {', '.join(names[:40])}" if names else "there are none"


_ROWS = ("input", "input1", "input2")
_TAGS = re.compile(r"\{\{.*?\}\}|\{%.*?%\}|\{#.*?#\}", re.DOTALL)


class _Sandbox(SandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja tries attributes first, so a field called "items" or "values" would print as a method.
        if type(obj) is dict and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)


_STRICT = _Sandbox(undefined=jinja2.StrictUndefined)
_LENIENT = _Sandbox(undefined=jinja2.ChainableUndefined)


class Template:
    """A checked Jinja template. It must use the variables in `needs`, and may use those in `may_use`.

    With `appends`, a text that has no Jinja in it gets the needed variables added at its end.
    """

    def __init__(
        self,
        source: str,
        location: ConfigLocation,
        needs: Collection[str] = (),
        may_use: Collection[str] = (),
        appends: bool = False,
    ) -> None:
        self.location = location
        self._source = source
        self.is_template = "{{" in source or "{%" in source
        if appends and not self.is_template:
            source += "".join(f"\n\n{name}: {{{{ {name} }}}}" for name in needs)
        try:
            self._tree = _STRICT.parse(source)
            self.uses = meta.find_undeclared_variables(self._tree)
            self._template = _STRICT.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise location.error(f"line {error.lineno} of the template: {error.message}") from None
        known = [*needs, *may_use]
        if unknown := sorted(self.uses.difference(known)):
            raise location.error(f"the variable {unknown[0]!r} is undefined; {suggestion(unknown[0], known)}")
        if unused := [name for name in needs if name not in self.uses]:
            raise location.error(f"the template must use {unused[0]!r}")

    def render(self, **variables: Any) -> str:
        try:
            return self._template.render(variables)
        except Exception as error:
            raise CallError(self.location.message(_cause(error))) from None

    def instructions(self, **variables: Any) -> str:
        """Return the template's own words, rendered without any rows."""
        try:
            return _LENIENT.from_string(self._source).render(variables, inputs=[])
        except Exception:  # it computes with its rows: an average, say
            return _TAGS.sub("", self._source)

    def fields(self, guarded: bool = False) -> list[str]:
        """Return the row fields that it reads. Without `guarded`, leave out those that it tests for first."""
        return _fields(self._tree, _ROWS, "inputs", guarded)

    def results_fields(self) -> list[str]:
        """Return the fields of earlier results that it reads without testing for them."""
        return _fields(self._tree, ("output",), "outputs", False)


class FieldPath:
    """The name of a row's field, or a path into one such as `author.name` or `tags[0]`."""

    def __init__(self, text: str, location: ConfigLocation) -> None:
        self.text = text
        self.location = location
        self.roots = list(dict.fromkeys([text, re.split(r"[.\[]", text)[0]]))  # a row needs one of these
        self._path = None
        if len(self.roots) > 1:
            try:
                self._path = _LENIENT.compile_expression(f"row[root]{text[len(self.roots[1]) :]}", False)
            except jinja2.TemplateSyntaxError:
                del self.roots[1]

    def get(self, row: dict[str, Any], missing: Any = None) -> Any:
        if self.text in row or not self._path:
            return row.get(self.text, missing)
        value = self._path(row=row, root=self.roots[1])
        return missing if isinstance(value, jinja2.Undefined) else value

    def __call__(self, row: dict[str, Any]) -> Any:
        if (value := self.get(row, ...)) is ...:
            raise CallError(self.location.message(f"the row has no field {self.text!r}"))
        return value


class Expression:
    """A checked Python expression. It is the pipeline's own code, as trusted as a `code_map`."""

    def __init__(self, source: str, location: ConfigLocation, variables: Collection[str]) -> None:
        self.source = source.strip()
        self.location = location
        try:
            tree = ast.parse(self.source, mode="eval")
        except (SyntaxError, ValueError) as error:
            raise location.error(f"not a Python expression: {error.args[0]}") from None
        names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
        bound = {node.id for node in names if isinstance(node.ctx, ast.Store)}
        bound.update(node.arg for node in ast.walk(tree) if isinstance(node, ast.arg))
        if unknown := sorted(
            {node.id for node in names}.difference(bound, variables, _GLOBALS, dir(builtins))
        ):
            raise location.error(f"the name {unknown[0]!r} is undefined; {suggestion(unknown[0], variables)}")
        self._tree = tree
        self._code = compile(tree, str(location), "eval")

    def __call__(self, **variables: Any) -> bool:
        try:
            return bool(eval(self._code, _GLOBALS | variables))
        except Exception as error:
            raise CallError(self.location.message(_cause(error))) from None

    def fields(self, variable: str) -> list[str]:
        """Return the `x` of each `variable["x"]`, unless an `in` or a `get` looks for it first."""
        everything = list(ast.walk(self._tree))
        strings = [node.value for node in everything if isinstance(node, ast.Constant)]
        read = [
            node.slice.value
            for node in everything
            if isinstance(node, ast.Subscript)
            and isinstance(node.slice, ast.Constant)
            and isinstance(node.slice.value, str)
            and getattr(node.value, "id", None) == variable
        ]
        return [name for name in read if strings.count(name) == read.count(name)]


_GLOBALS: dict[str, Any] = {"math": math, "re": re}


def _cause(error: Exception) -> str:
    if isinstance(error, jinja2.TemplateError):
        return str(error).replace("'dict object' has no attribute", "there is no field")
    return f"{type(error).__name__}: {error}"


def _fields(tree: nodes.Template, rows: Collection[str], many: str, guarded: bool) -> list[str]:
    """Return the fields that a template reads of the variables `rows`, and of the elements of `many`."""
    loops = [loop for loop in tree.find_all(nodes.For) if _is(loop.iter, many)]
    scopes = [(tree, name) for name in rows] + [(loop, getattr(loop.target, "name", "")) for loop in loops]
    read = [name for scope, row in scopes for name in _read(scope, row, many)]
    if guarded:
        return list(dict.fromkeys(read))
    optional = set(dir(dict))
    for node in tree.find_all((nodes.Test, nodes.Filter, nodes.Compare, nodes.Call)):
        if isinstance(node, nodes.Compare | nodes.Call):  # "x" in input, input.get("x")
            optional.update(str(constant.value) for constant in node.find_all(nodes.Const))
        elif getattr(node, "name", "") in ("defined", "undefined", "default", "d"):
            optional.update(name for _, row in scopes for name in _read(node, row, many))
    return [name for name in dict.fromkeys(read) if name not in optional]


def _read(scope: nodes.Node, row: str, many: str) -> Iterator[str]:
    # A name that the template sets again, or that another loop takes, may not be a row.
    bindings = sum(name.name == row and name.ctx != "load" for name in scope.find_all(nodes.Name))
    if bindings > (1 if isinstance(scope, nodes.For) else 0):
        row = ""
    for node in scope.find_all((nodes.Getattr, nodes.Getitem)):
        assert isinstance(node, nodes.Getattr | nodes.Getitem)
        owner = node.node
        if _is(owner, row) or (isinstance(owner, nodes.Getitem) and _is(owner.node, many)):
            name = node.attr if isinstance(node, nodes.Getattr) else getattr(node.arg, "value", None)
            if isinstance(name, str):
                yield name


def _is(node: nodes.Node, name: str) -> bool:
    return isinstance(node, nodes.Name) and node.name == name
