"""Libraries that only some calls need."""

import importlib
from typing import Any

from tractax.core.errors import MissingLibrary


def needed(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise MissingLibrary(f"this needs {package}; run: pip install {package}") from error
