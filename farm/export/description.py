"""The header of an export that has no C dispatcher: its winners as tables."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from farm.export.c_templates import environment_in, identifier

HEADER = "farm_export.h"


def header(by_folder: Mapping[str, Mapping[str, Any]]) -> dict[str, bytes]:
    """Takes the manifests of the winners' own exports, by rank."""
    template = environment_in(Path(__file__).parent).get_template("description.h.jinja")
    prefix = identifier(next(iter(by_folder.values()))["kernel"])
    return {HEADER: template.render(prefix=prefix, winners=list(by_folder.items())).encode()}
