"""Lets nnDetection find the `nnattn_*` training configs."""

from pathlib import Path

from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.search_path_plugin import SearchPathPlugin

import nndet_detr
from nndet_detr.nndetection_version import detect_host_version, find_host_directory


class NnattnSearchPath(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if find_host_directory():
            # A file path, since a package path would import the plug-in, and torch, into every Hydra program.
            # An unknown version gets configs too: their import then raises an error that names the supported versions.
            configs = Path(nndet_detr.__file__).with_name("nndetection") / "conf" / (detect_host_version() or "v20")
            search_path.append(provider="nnattn", path=f"file://{configs}")
