"""A YAML loader with size limits, for which ``48:00:00``, ``no`` and ``010`` are strings and ``1e-3`` is a number."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import yaml

from hopt.errors import SettingError
from hopt.util.validation import parse_mapping

MAX_FILE_BYTES = 256 * 1024
MAX_NESTING_DEPTH = 20
MAX_VALUE_COUNT = 100_000  # counted after alias expansion

_SCALAR_PATTERNS = {
    "null": r"|~|null|Null|NULL",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]{0,99}(_[0-9]{3})*)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+|\.inf)",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012
    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > MAX_NESTING_DEPTH:
            raise yaml.MarkedYAMLError(
                problem=f"the nesting exceeds {MAX_NESTING_DEPTH} levels", problem_mark=self.get_mark()
            )
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        node, seen_keys = super().compose_mapping_node(anchor), set()
        for key_node, _ in node.value:
            if (key := str(key_node.value)) in seen_keys:
                raise yaml.MarkedYAMLError(problem=f"the key {key!r} is repeated", problem_mark=key_node.start_mark)
            seen_keys.add(key)
        return node

    def construct_document(self, node: Any) -> Any:
        stack, value_count = [(node, 1)], 0
        while stack:
            parent, depth = stack.pop()
            children = [] if isinstance(parent, yaml.ScalarNode) else parent.value
            if (value_count := value_count + len(children)) > MAX_VALUE_COUNT or depth > MAX_NESTING_DEPTH:
                raise yaml.MarkedYAMLError(
                    problem=f"the aliases expand to more than {MAX_VALUE_COUNT:,} values or {MAX_NESTING_DEPTH} levels"
                )
            stack += [(child[1] if isinstance(child, tuple) else child, depth + 1) for child in children]
        return super().construct_document(node)


for _tag, _pattern in _SCALAR_PATTERNS.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


def parse_yaml(text: str | bytes, source: object) -> Any:
    """Parse ``text``. ``source`` identifies ``text`` in error messages."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line_suffix = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SettingError(
            f"{source}{line_suffix}: {error.problem}. Check the quotes, and indent with spaces."
        ) from None
    except (yaml.YAMLError, ValueError) as error:
        raise SettingError(f"{source} cannot be read: {str(error).splitlines()[0]}. Save it as UTF-8.") from None


def read_yaml_file(path: Path) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SettingError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    if len(content) > MAX_FILE_BYTES:
        raise SettingError(
            f"{path} is larger than {MAX_FILE_BYTES // 1024} KB, the limit. Use ranges instead of long lists."
        )
    return parse_mapping(str(path), parse_yaml(content, path))
