"""A Hydra config source for a user's own files, with limits on their depth and size."""

import re
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from fl_crypt.config.choices import list_config_groups
from fl_crypt.system.errors import InputError, describe_error
from fl_crypt.system.text_files import read_text_file

SCHEME = "user"
MAX_NESTING = 32
MAX_VALUES = 10_000

_SUFFIXES = (".yaml", ".yml", ".YAML", ".YML")
# The comments, document markers and directives before a file's first value.
_PREAMBLE = re.compile(r"(\s*(#.*|---|%.*)\s*?(\n|$))*")
_PACKAGE_DIRECTIVE = re.compile(r"#\s*@package\s+(\S+)")


class UserConfigSource(FileConfigSource):
    """Hydra's file source, extended to accept what editors and users write.

    That is the suffix `.yml`, a byte-order mark, a leading `---`, and a choice written as
    `strategy: fedprox`.
    """

    @staticmethod
    def scheme() -> str:
        return SCHEME

    def is_config(self, config_path: str) -> bool:
        return self._find_file(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> Any:
        names = super().list(config_path, results_filter)
        return sorted({name.removesuffix(".yml") for name in names})

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._find_file(config_path) or Path(self.path, config_path)
        try:
            text = read_text_file(path)
            _validate_depth(text, path)
            _validate_root(yaml.compose(text), path)
            tree = OmegaConf.create(text)
        except (yaml.YAMLError, UnicodeError) as error:
            raise InputError(
                f"the config file {path} is not YAML: {describe_error(error)}"
            ) from None
        package = _parse_package(text)
        if package == "_global_":
            values: Any = OmegaConf.to_container(tree)
            _move_choices_to_defaults(values)
            tree = OmegaConf.create(values)
        return ConfigResult(self.provider, f"{SCHEME}://{self.path}", tree, {"package": package})

    def _find_file(self, config_path: str) -> Path | None:
        stem = re.sub(r"\.ya?ml$", "", config_path)
        candidates = (Path(self.path, stem + suffix) for suffix in _SUFFIXES)
        return next((path for path in candidates if path.is_file()), None)


def register_config_source() -> None:
    """Make `UserConfigSource` available in Hydra's search path. This is idempotent."""
    SourcesRegistry.instance().register(UserConfigSource)


def validate_nesting(text: str, location: object) -> None:
    """Raise an InputError that names `location` if the brackets in `text` are nested too deeply.

    Hydra's parsers would take minutes on such a text, or overflow the stack.
    """
    depth = 0
    for bracket in re.findall(r"[][(){}]", text):
        depth = depth + 1 if bracket in "[({" else max(0, depth - 1)
        if depth > MAX_NESTING:
            raise create_nesting_error(location)


def create_nesting_error(location: object) -> InputError:
    """Return the error for settings at `location` that exceed `MAX_NESTING`."""
    return InputError(
        f"{location} is nested more than {MAX_NESTING} levels deep, which is the limit"
    )


def _validate_depth(text: str, path: Path) -> None:
    depth = 0
    for event in yaml.parse(text):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        elif isinstance(event, yaml.ScalarEvent):
            validate_nesting(event.value, path)
        if depth > MAX_NESTING:
            raise create_nesting_error(path)


def _validate_root(root: yaml.Node | None, path: Path) -> None:
    """Require a mapping of at most `MAX_VALUES` values. A few aliases can expand to billions."""
    if root and not isinstance(root, yaml.MappingNode):
        raise InputError(f"the config file {path} must hold `key: value` lines")
    stack = [root]
    for _ in range(MAX_VALUES):
        node = stack.pop()
        if isinstance(node, yaml.MappingNode):
            stack += [value for _, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            stack += node.value
        if not stack:
            return
    raise InputError(f"the config file {path} has more than the limit of {MAX_VALUES:,} values")


def _parse_package(text: str) -> str | None:
    """Return the name in the file's `# @package` directive, if it has one."""
    preamble = _PREAMBLE.match(text.replace("\r", "\n"))
    directive = _PACKAGE_DIRECTIVE.search(preamble[0] if preamble else "")
    return directive[1] if directive else None


def _move_choices_to_defaults(values: dict[str, Any]) -> None:
    """Give `strategy: fedprox` in a file the meaning of the override `strategy=fedprox`."""
    groups = list_config_groups().keys() - {"experiment"}
    for key, value in list(values.items()):
        if key in groups and isinstance(value, str) and "${" not in value:
            del values[key]
            values["defaults"] = [*(values.get("defaults") or []), {f"override /{key}": value}]
