"""Reads a recipe's YAML without YAML's surprises.

Values stay text, for each setting's own type to convert: YAML would make numbers of `2024_01` and `010`, false of `no`,
and a date of `2026-01-02`. Nothing may be given twice. The work is bounded, whatever aliases or `extends` multiply.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from trainer.errors import InputError

MAX_DEPTH = 8
_LIMITS = {"files": 32, "characters": 100_000, "keys and values": 4_000}
_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_TAG + name for name in ("str", "int", "float", "bool", "null", "timestamp", "value", "seq", "map")}


class _Fault(Exception):
    """Its text goes on from the name of the file or flag."""


class _Allowance:
    def __init__(self) -> None:
        self._left = dict(_LIMITS)

    def spend(self, unit: str, count: int = 1) -> None:
        self._left[unit] -= count
        if self._left[unit] < 0:
            raise _Fault(
                f"makes the recipe too large: it may have {_LIMITS[unit]:,} {unit}, counting what its aliases and "
                "`extends` repeat. Shorten it, or check that this is the right file."
            )


class _Composer(yaml.SafeLoader):
    """Stops at the limits while it parses, since parsing is itself slow and recursive."""

    def __init__(self, text: bytes | str, allowance: _Allowance) -> None:
        super().__init__(text)
        self._allowance, self._depth = allowance, 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._allowance.spend("keys and values")
        _check_depth(self._depth, self.peek_event())
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


class RecipeReader:
    """Reads one recipe and those that it extends, which share the limits."""

    def __init__(self) -> None:
        self._written, self._expanded = _Allowance(), _Allowance()

    def settings(self, file: Path) -> dict[str, Any]:
        """By dotted key: text, a list of texts, None, or {} for an empty group."""
        try:
            self._written.spend("files")
            root = self._compose(_start_of(file))
            if root is None or root.tag == _TAG + "null":
                return {}
            if not isinstance(root, yaml.MappingNode):
                raise _Fault("must hold `key: value` lines.")
            return self._each_once(root)
        except _Fault as fault:
            raise InputError(f"{file} {fault}") from None

    def document(self, file: Path) -> Any:
        """Any nesting of groups, lists and text, for a study. A group named `settings` is read as a recipe is."""
        try:
            root = self._compose(_start_of(file))
            return root and self._tree(root, "", depth=0)
        except _Fault as fault:
            raise InputError(f"{file} {fault}") from None

    def _tree(self, node: yaml.Node, prefix: str, depth: int) -> Any:
        if isinstance(node, yaml.MappingNode) and prefix.split(".")[-2:] == ["settings", ""]:
            return self._each_once(node)
        if isinstance(node, yaml.MappingNode):
            entries = self._entries(node, prefix, depth).items()
            return {name: self._tree(inner, f"{prefix}{name}.", depth + 1) for name, (_, inner) in entries}
        if isinstance(node, yaml.SequenceNode):
            self._visit(node, depth)
            return [self._tree(item, prefix, depth + 1) for item in node.value]
        return self._value(node, depth)

    def flag_list(self, key: str, text: str) -> Any:
        try:
            return self._value(self._compose(text), depth=0)
        except _Fault as fault:
            raise InputError(f"--{key} {fault} Write a list as '[first, second]'.") from None

    def _compose(self, text: bytes | str) -> Any:
        self._written.spend("characters", len(text))
        try:
            return _Composer(text, self._written).get_single_node()
        except yaml.MarkedYAMLError as error:
            marked = ((error.context, error.context_mark), (error.problem, error.problem_mark))
            cause = ", ".join(what[:200] + (f" (line {at.line + 1})" if at else "") for what, at in marked if what)
            raise _Fault(f"is not valid YAML: {cause}.") from None
        except yaml.reader.ReaderError as error:
            raise _Fault(f"is not plain text at position {error.position}. Save it as UTF-8.") from None
        except (ValueError, OverflowError):  # PyYAML lets these out of an escape such as "\U99999999"
            raise _Fault("is not valid YAML. Put text with backslashes in single quotes.") from None

    def _each_once(self, root: yaml.MappingNode) -> dict[str, Any]:
        """`optim.lr: 1` and `optim: {lr: 2}` are different keys to YAML, and one setting."""
        values: dict[str, Any] = {}
        lines: dict[str, int] = {}
        group_lines: dict[str, int] = {}
        for key, line, value in self._leaves(root, "", depth=0):
            groups = [key[:end] for end, letter in enumerate(key) if letter == "."]
            for name, seen in ((key, group_lines), (key, lines), *((group, lines) for group in groups)):
                if name in seen:
                    raise _twice(name, seen[name], line)
            values[key], lines[key] = value, line
            group_lines |= dict.fromkeys(groups, line)
        return values

    def _leaves(self, group: yaml.MappingNode, prefix: str, depth: int) -> Iterator[tuple[str, int, Any]]:
        for name, (key, node) in self._entries(group, prefix, depth).items():
            below = depth + 1 + name.count(".")
            _check_depth(below, key)
            if isinstance(node, yaml.MappingNode) and node.value:
                yield from self._leaves(node, f"{prefix}{name}.", below)
            else:
                yield prefix + name, _line(key), self._value(node, below)

    def _entries(self, group: yaml.Node, prefix: str, depth: int) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """A group's own entries, over those that it takes from others with `<<`."""
        self._visit(group, depth)
        if not isinstance(group, yaml.MappingNode):
            raise _Fault(f"merges something that is not a group of settings, from line {_line(group)}. Remove its <<.")
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, node in group.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _Fault(f"has a key that is not a name, in line {_line(key)}. Put text with braces in quotes.")
            self._expanded.spend("keys and values")
            self._expanded.spend("characters", len(prefix) + len(key.value))
            if key.value in own:
                raise _twice(prefix + key.value, _line(own[key.value][0]), _line(key))
            own[key.value] = key, node
        if "<<" in own:
            _, others = own.pop("<<")
            for other in others.value if isinstance(others, yaml.SequenceNode) else [others]:
                own = self._entries(other, prefix, depth + 1) | own
        return own

    def _value(self, node: yaml.Node, depth: int) -> Any:
        self._visit(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self._text(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return {}
        return None if node.tag == _TAG + "null" else node.value

    def _text(self, item: yaml.Node, depth: int) -> str:
        self._visit(item, depth)
        if not isinstance(item, yaml.ScalarNode):
            raise _Fault(f"has a list or a group inside a list, in line {_line(item)}. If it is text, quote it.")
        return item.value

    def _visit(self, node: yaml.Node, depth: int) -> None:
        _check_depth(depth, node)
        self._expanded.spend("keys and values")
        if node.tag not in _PLAIN_TAGS:
            tag = node.tag.replace(_TAG, "!!")[:60]
            raise _Fault(f"has the tag {tag} in line {_line(node)}. Remove it or, if it is text, quote it.")
        if isinstance(node, yaml.ScalarNode):
            self._expanded.spend("characters", len(node.value))
            if "\0" in node.value:
                raise _Fault(f"has a null character in line {_line(node)}. Put text with backslashes in single quotes.")


def _start_of(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(_LIMITS["characters"] + 1)


def _line(place: Any) -> int:
    return place.start_mark.line + 1


def _check_depth(depth: int, place: Any) -> None:
    if depth > MAX_DEPTH:
        raise _Fault(
            f"is nested more than {MAX_DEPTH} deep in line {_line(place)}, or an alias there holds itself. "
            "No setting is that deep."
        )


def _twice(name: str, first: int, second: int) -> _Fault:
    return _Fault(f"gives {name[:100]} twice, in line {first} and in line {second}. Join them, or remove one.")
