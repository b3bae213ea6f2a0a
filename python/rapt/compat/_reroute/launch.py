"""Hands a request from `rapt run` down to every process below it, through the environment."""

import json
import os
from dataclasses import asdict
from pathlib import Path

from rapt.compat import _count
from rapt.compat._reroute.install import Request, install

_STARTUP = Path(__file__).with_name("startup")
_VARIABLE = "_RAPT_RUN"  # Read by the `sitecustomize` in that directory.


def environment(request: Request, tally_directory: Path) -> dict[str, str]:
    """This process's environment, plus what makes a Python started in it call `join`."""
    settings = {"request": asdict(request), "tally": str(tally_directory)}
    search_path = filter(None, (str(_STARTUP), os.environ.get("PYTHONPATH")))
    return {
        **os.environ,
        _VARIABLE: json.dumps(settings),
        "PYTHONPATH": os.pathsep.join(search_path),
    }


def join(variable: str) -> None:
    """Reroute this process, and count its calls, as the variable's value asks."""
    settings = json.loads(variable)
    install(**settings["request"])
    _count.share(Path(settings["tally"]))
