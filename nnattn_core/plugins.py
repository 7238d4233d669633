"""The registry of users' networks, losses and trainers, from entry points and from `add_plugin`.

A run stores a `PluginRecord` of each. A record is only compared with the registry: nothing that it names is imported.
"""

from __future__ import annotations

import os
import re
import sys
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Callable, Dict, Literal, Mapping

from nnattn_core.errors import InputError

PluginKind = Literal["detector", "backbone", "loss", "unet", "unet_trainer", "timm_model"]
PluginRecord = Dict[str, Any]

ENTRY_POINT_GROUPS = {
    "detector": "nnattn.detectors",
    "backbone": "nnattn.backbones",
    "loss": "nnattn.losses",
    "unet": "nnattn.unets",
    "unet_trainer": "nnattn.unet_trainers",
    "timm_model": "nnattn.timm_models",
}
MODEL_KINDS = ("detector", "unet")  # both are values of --model, so they share their names
BUILT_IN_MODELS = (
    *("nndetr", "dino", "conditional-detr", "detr", "attention-unet", "unet", "widened-unet", "unet-components"),
    *("ag-sononet", "sononet", "egdcl", "tienet"),
)
BUILT_IN_NAMES = {"detector": BUILT_IN_MODELS, "unet": BUILT_IN_MODELS, "backbone": ("residual", "plain")}
# A name is part of a directory name, and of the syntax of --models and --set.
NAME_PATTERN = re.compile(r"(?!(true|false|null|none)$)(?!.*-(quarter|seed\d+)$)[a-z][a-z0-9._-]{0,63}")
ALLOW_CHANGES_VARIABLE = "NNATTN_ALLOW_CHANGED_PLUGINS"


@dataclass(frozen=True)
class Plugin:
    """`reference` is `module:attribute`. `distribution` and `version` are None for a plug-in of `add_plugin`."""

    kind: str
    name: str
    reference: str
    load_target: Callable[[], Any]
    distribution: str | None = None
    version: str | None = None
    source_digest: str | None = None  # given if the source is not available in this process

    def __str__(self) -> str:
        return f"The {self.kind} {self.name} of {_describe_origin(self.distribution, self.version)}"

    @cached_property
    def target(self) -> Any:
        try:
            target = self.load_target()
        except (Exception, SystemExit) as error:
            cause = f"failed to load from {self.reference} ({type(error).__name__}: {error})"
            raise InputError(self, cause, "correct or reinstall its package") from error
        _require_definition(self, target)
        return target

    @cached_property
    def record(self) -> PluginRecord:
        from nnattn_core.source_digests import compute_source_digest

        return {
            "name": self.name,
            "distribution": self.distribution,
            "version": self.version,
            "object": self.target.__name__,
            "source_digest": self.source_digest or compute_source_digest(self.target),
        }


added_plugins: dict[tuple[str, str], Plugin] = {}


def add_plugin(kind: PluginKind, name: str, target: Callable[..., Any]) -> None:
    """Make the class or function `target` available as `name`, in this process and in the jobs that it submits.

    `name` becomes a model for a "detector" or a "unet", and otherwise a value of the setting `backbone` (also for a
    "timm_model"), `loss` or `trainer`. Raise `InputError` if it is in use. A redefinition of `target` replaces it.
    """
    if kind not in ENTRY_POINT_GROUPS:
        raise InputError(f"The plug-in kind {kind!r}", "is not known", f"choose from {', '.join(ENTRY_POINT_GROUPS)}")
    _require_definition(f"The {kind} {name}", target)
    plugin = Plugin(kind, name, f"{target.__module__}:{target.__qualname__}", lambda: target)
    others = [
        other for other in _list_namesakes(kind, name) if (other.kind, other.reference) != (kind, plugin.reference)
    ]
    _require_usable_name([plugin, *others])
    if not any(other.distribution for other in _list_namesakes(kind, name)):  # or else it is that entry point's object
        added_plugins[kind, name] = plugin
        _ = plugin.record  # the source file may be edited while this process runs


def list_plugins(kind: str) -> list[Plugin]:
    """Return the plug-ins of `kind`, without importing them."""
    return [plugin for plugin in (*_scan_entry_points(tuple(sys.path)), *added_plugins.values()) if plugin.kind == kind]


def find_plugin(kind: str, name: str) -> Plugin | None:
    """Return None if `name` is built in or unknown. Raise `InputError` if several packages offer it."""
    if namesakes := _list_namesakes(kind, name):
        _require_usable_name(namesakes)
    return next((plugin for plugin in namesakes if plugin.kind == kind), None)


def get_plugin(kind: str, name: str) -> Plugin:
    if not (plugin := find_plugin(kind, name)):
        names = ", ".join([*BUILT_IN_NAMES.get(kind, ()), *(other.name for other in list_plugins(kind))])
        remedy = f"choose from {names}, or " * bool(names) + "install its package, or call nnattn.add_plugin"
        raise InputError(f"The {kind} {name}", "is not known", remedy)
    return plugin


def load_recorded_plugin(kind: str, record: Any) -> Any:
    """Return the class or function that `record` describes. Raise `InputError` rather than return another."""
    if kind not in ENTRY_POINT_GROUPS or not isinstance(record, dict) or not isinstance(record.get("name"), str):
        raise InputError(f"The model's record of its {kind}", "is damaged", "copy the model again, unedited")
    name, distribution, version = record["name"], record.get("distribution"), record.get("version")
    location = f"The model's {kind} {name}"
    remedy = f"in Python, first call nnattn.add_plugin({kind!r}, {name!r}, {record.get('object')})"
    remedy = f"install {distribution}=={version}" if distribution else remedy
    namesakes = [plugin for plugin in list_plugins(kind) if plugin.name == name]
    matches = [plugin for plugin in namesakes if _normalise_name(plugin.distribution) == _normalise_name(distribution)]
    if not distribution and not matches and record.get("source_digest"):  # the script's code has become a package
        matches = [plugin for plugin in namesakes if plugin.record["source_digest"] == record["source_digest"]]
    if not matches:
        cause = f"comes from {_describe_origin(distribution, version)}, and is not available in this process"
        others = [_describe_origin(plugin.distribution, plugin.version) for plugin in namesakes]
        raise InputError(location, cause + "".join(f"; {other} offers another {name}" for other in others), remedy)
    plugin = matches[0]
    digests = {plugin.record["source_digest"], record.get("source_digest")} - {None}
    is_changed = len(digests) > 1 or plugin.record["object"] != record.get("object")
    if is_changed and os.environ.get(ALLOW_CHANGES_VARIABLE) != "1":
        cause = f"had other code in training than {plugin.reference} has now"
        remedy = f"install {distribution}=={version} as it was" if distribution else "restore the code"
        remedy += f", or train with another --out; if it computes the same, set {ALLOW_CHANGES_VARIABLE}=1"
        raise InputError(location, cause, remedy)
    return plugin.target


def allows_cuda_graph(records: Mapping[str, PluginRecord]) -> bool:
    """A replayed graph runs no Python, which would silently freeze a plug-in's counters and random branches."""
    return all(getattr(load_recorded_plugin(*item), "supports_cuda_graphs", False) for item in records.items())


def _require_definition(location: object, target: Any) -> None:
    if not callable(target) or not hasattr(target, "__qualname__"):
        raise InputError(location, f"is an instance of {type(target).__name__}", "give a class or a function")


def _list_namesakes(kind: str, name: str) -> list[Plugin]:
    kinds = MODEL_KINDS if kind in MODEL_KINDS else (kind,)
    return [plugin for other_kind in kinds for plugin in list_plugins(other_kind) if plugin.name == name]


def _require_usable_name(namesakes: list[Plugin]) -> None:
    first, *others = namesakes
    if others or first.name in BUILT_IN_NAMES.get(first.kind, ()):
        owners = [f"{other.reference} of {_describe_origin(other.distribution, other.version)}" for other in others]
        cause = f"has the same name as {', '.join(owners) or 'a built-in one'}"
        raise InputError(first, cause, "rename it, or uninstall its package")
    if not isinstance(first.name, str) or not NAME_PATTERN.fullmatch(first.name):
        remedy = (
            "use a lower-case letter, then up to 63 of a-z, 0-9, '.', '_' and '-'; do not end in -quarter or -seedN"
        )
        raise InputError(first, "has an invalid name", remedy)


def _describe_origin(distribution: str | None, version: str | None) -> str:
    return f"the package {distribution} {version}" if distribution else "a call of nnattn.add_plugin"


def _normalise_name(distribution: str | None) -> str:
    return re.sub(r"[-_.]+", "-", str(distribution or "")).lower()


@lru_cache(maxsize=8)
def _scan_entry_points(search_path: tuple[str, ...]) -> list[Plugin]:
    """`search_path` is the cache key. Of two copies of a distribution, the first on the path is used."""
    from importlib.metadata import distributions

    kinds = {group: kind for kind, group in ENTRY_POINT_GROUPS.items()}
    plugins: dict[str, list[Plugin]] = {}
    for distribution in distributions():
        try:
            if points := [point for point in distribution.entry_points if point.group in kinds]:
                origin = distribution.metadata["Name"], distribution.version
                found = [Plugin(kinds[point.group], point.name, point.value, point.load, *origin) for point in points]
                plugins.setdefault(_normalise_name(origin[0]), found)
        except Exception:  # malformed metadata must not affect other packages' names
            continue
    return [plugin for found in plugins.values() for plugin in found]
