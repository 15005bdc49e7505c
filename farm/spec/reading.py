"""Reading a spec, and saying what is wrong with it."""

import textwrap
import tomllib
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from farm.files.reading import read_text
from farm.records.errors import FarmError
from farm.spec.messages import error_lines
from farm.spec.schema import Keys

T = TypeVar("T", bound=Keys)

MAX_SPEC_BYTES = 4 << 20


def read_toml(path: Path, schema: type[T]) -> T:
    text = read_text(path, MAX_SPEC_BYTES)
    try:
        document = tomllib.loads(text)
        return schema.model_validate(document)
    except ValidationError as invalid:
        lines = error_lines(invalid, document)
        raise FarmError("\n".join(f"{path}: {line}" for line in lines)) from None
    except FarmError as error:
        raise FarmError(textwrap.indent(str(error), f"{path}: ")) from None
    except ValueError as error:
        raise FarmError(f"{path}: not valid TOML: {error}") from None
    except RecursionError:
        raise FarmError(f"{path}: its arrays or tables are nested too deeply") from None
