"""The nnDetection plug-in. Importing it registers the four detectors with nnDetection, if that is installed.

Only `v01` and `v20` import nnDetection.
"""

from importlib import import_module

from nnattn_core.process_state import configure_allocator_in_host_command
from nndet_detr.nndetection_version import MISSING_HOST_MESSAGE, find_host_directory, require_host

if find_host_directory():
    configure_allocator_in_host_command()
    _version = require_host()
    try:
        import_module(f"{__name__}.{_version}")
    except ImportError as error:
        raise ImportError(MISSING_HOST_MESSAGE.format(f"the installed one is incompatible ({error})")) from error
