"""Sending the plug-ins that a script added to the jobs that it submits."""

import os
import pickle
import sys
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial

import cloudpickle

from nnattn_core.errors import InputError
from nnattn_core.plugins import Plugin, added_plugins


@dataclass(frozen=True)
class JobPlugins:
    """`search_path` is the submitter's `sys.path`, which has the script's directory."""

    search_path: tuple[str, ...] = ()
    plugins: tuple[Plugin, ...] = ()

    @staticmethod
    def collect(required_names: Collection[object]) -> "JobPlugins":
        """A plug-in that cannot be pickled is an error if it is in `required_names`, and is otherwise omitted."""
        plugins = []
        for plugin in added_plugins.values():
            try:
                load_target = partial(pickle.loads, _pickle_by_value(plugin))  # a job loads only what it uses
            except Exception as error:
                if plugin.name not in required_names:
                    continue
                cause = f"cannot be sent to a job ({type(error).__name__}: {error})"
                raise InputError(plugin, cause, "install it as an entry point, or train on one device") from error
            plugins.append(replace(plugin, load_target=load_target, source_digest=plugin.record["source_digest"]))
        return JobPlugins(tuple(map(os.path.abspath, sys.path)), tuple(plugins))

    def install(self) -> None:
        sys.path += [path for path in self.search_path if path not in sys.path]
        added_plugins.update({(plugin.kind, plugin.name): plugin for plugin in self.plugins})


def _pickle_by_value(plugin: Plugin) -> bytes:
    """Include the code of the plug-in's module, which may be edited while the job is queued."""
    module = sys.modules.get(plugin.target.__module__)
    if module is None or module.__name__ in cloudpickle.list_registry_pickle_by_value():
        return cloudpickle.dumps(plugin.target)
    cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(plugin.target)
    finally:
        cloudpickle.unregister_pickle_by_value(module)
