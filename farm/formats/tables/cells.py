"""What a table's cells mean. A column is read as a whole, since `1,234` alone could be either of two numbers."""

import math
import re
import statistics
from collections.abc import Sequence

from farm.records.candidate import Value
from farm.records.measurement import STATUSES, Status
from ptxopt import actions

_GROUPING = re.compile(r"(?<=\d)[ '\u2019\xa0\u202f](?=\d{3})")
_NUMBER = re.compile(r"[-+]?(?=[.,]?[0-9])[0-9.,]{1,40}(?:[eE][-+]?[0-9]{1,3})?")
_WHOLE = re.compile(r"[-+]?[0-9]{1,19}")
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(?:[{mark}]\d{{3}})+") for mark in ".,"}
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]|#N/A|#{3,}")
_OTHER = {".": ",", ",": "."}


class CellError(ValueError):
    """A table cell that cannot be read. The error names the first row that holds the cell's `text`."""

    def __init__(self, text: str, problem: str) -> None:
        super().__init__(problem)
        self.text = text


def _bare(text: str) -> str:
    return _GROUPING.sub("", text).replace("\u2212", "-")


def _shown_mark(number: str) -> str | None:
    """The decimal mark, if this number leaves no doubt of it."""
    marks = [character for character in number if character in ".,"]
    if len(set(marks)) == 2:
        return marks[-1]
    if len(marks) > 1:
        return _OTHER[marks[0]]
    return marks[0] if marks and not _GROUPED[marks[0]].fullmatch(number) else None


def _numbers(texts: Sequence[str], usual_mark: str | None) -> dict[str, float]:
    """The value of each text that is a number. `usual_mark` settles a column that does not show its own."""
    bare = {text: number for text in texts if _NUMBER.fullmatch(number := _bare(text))}
    shown = [mark for mark in map(_shown_mark, bare.values()) if mark]
    present = [mark for mark in ".," if any(mark in number for number in bare.values())]
    mark = max(".,", key=shown.count) if shown else usual_mark or (present[0] if present else ".")
    numbers = {}
    for text, number in bare.items():
        whole, point, fraction = number.partition(mark)
        if _OTHER[mark] in whole and not _GROUPED[_OTHER[mark]].fullmatch(whole):
            raise CellError(text, f"is not a number with the decimal mark {mark!r} of its column")
        try:
            numbers[text] = float(whole.replace(_OTHER[mark], "") + point.replace(",", ".") + fraction)
        except ValueError:
            raise CellError(text, "is not a number") from None
    return numbers


def _without_unit(text: str) -> str:
    return text.removesuffix("ms").strip()


def two_way_time(texts: Sequence[str], separator: str) -> str | None:
    """A time such as `1,250`, in a column that does not show its decimal mark, whose mark is taken for a decimal one.

    Where it stands among whole numbers, and the other reading is as likely, that could make it win: `CellError`.
    """
    numbers = {text: _bare(_without_unit(text)) for text in dict.fromkeys(texts)}
    doubtful = {text: mark for text, number in numbers.items() for mark in ".," if _GROUPED[mark].fullmatch(number)}
    if not doubtful or decimal_mark(texts):
        return None
    usual = "," if separator == ";" else "."
    wholes = [abs(int(number)) for number in numbers.values() if _WHOLE.fullmatch(number)]
    typical, has_both = statistics.median(wholes or [0]), len(set(doubtful.values())) > 1
    for text, mark in doubtful.items():
        large = int(numbers[text].replace(mark, ""))
        # What writes 950 with no fraction would not write 1.250 with a zero at its end.
        if has_both or (wholes and (mark != usual or large % 10 == 0 or typical > large / math.sqrt(1000))):
            raise CellError(text, f"may be either of two numbers; write it as {large}, or as {numbers[text]}0")
    return next((text for text, mark in doubtful.items() if mark != usual), None)


def times(texts: Sequence[str]) -> dict[str, float]:
    """Milliseconds, for the cells of the rows that are `ok`."""
    bare = {text: _without_unit(text) for text in dict.fromkeys(texts)}
    try:
        numbers = _numbers(list(bare.values()), None)
    except CellError as error:
        raise CellError(next(text for text in bare if bare[text] == error.text), str(error)) from None
    found = {text: numbers.get(number, math.nan) for text, number in bare.items()}
    for text, time_ms in found.items():
        if not 0 < time_ms < math.inf:
            raise CellError(text, "is not a time above 0, which a row that is ok needs")
    return found


def values(texts: Sequence[str], decimal_mark: str | None, separator: str) -> dict[str, Value]:
    """A parameter's values: booleans, numbers or, as in a spec, strings for all else."""
    distinct = list(dict.fromkeys(texts))
    if "" in distinct:
        raise CellError("", "is empty; if the column is no parameter, name those that are with --parameters")
    for text in filter(_SPREADSHEET_ERROR.fullmatch, distinct):
        raise CellError(text, "is a spreadsheet's error")
    if all(text.lower() in ("true", "false") for text in distinct):
        return {text: text.lower() == "true" for text in distinct}
    if all(map(_WHOLE.fullmatch, distinct)):
        return {text: int(text) for text in distinct}
    words = [text for text in distinct if not _NUMBER.fullmatch(_bare(text))]
    # Among thousands of numbers a lone word is a slip, where a value that was tuned would come again and again.
    if len(words) == 1 and len(texts) >= 2 * len(distinct) and texts.count(words[0]) == 1:
        raise CellError(words[0], "is not a number, as the rest of its column is")
    wholes: dict[str, Value] = {text: int(text) for text in distinct if _WHOLE.fullmatch(text)}
    others = [text for text in distinct if text not in wholes]
    # Semicolons go with either mark, and in other files a comma is seldom a decimal one.
    if wholes and others and separator == ";" and not (decimal_mark or words or any(map(_shown_mark, others))):
        for text in (text for text in others if re.search("[.,]", text)):
            raise CellError(
                text, f"may be either of two numbers; write it as {re.sub('[.,]', '', text)}, or as {text}0"
            )
    if wholes and all(_GROUPED[_OTHER[decimal_mark or "."]].fullmatch(text) for text in others):
        return wholes | {text: int(re.sub("[.,]", "", text)) for text in others}
    # "32,8" beside times with a decimal point is no number, and "11.10" beside "11.1" is a version.
    is_text = words or any(_shown_mark(text) not in (None, decimal_mark or _shown_mark(text)) for text in others)
    numbers = {} if is_text else _numbers(others, decimal_mark)
    if len(set(filter(math.isfinite, numbers.values()))) < len(others):
        return wholes | {text: text for text in others}
    return wholes | {text: int(number) if number.is_integer() else number for text, number in numbers.items()}


def decimal_mark(texts: Sequence[str]) -> str | None:
    """Of a column of times."""
    numbers = (_bare(_without_unit(text)) for text in dict.fromkeys(texts))
    return next((mark for number in numbers if _NUMBER.fullmatch(number) and (mark := _shown_mark(number))), None)


def statuses(texts: Sequence[str]) -> dict[str, Status]:
    found: dict[str, Status] = {}
    for text in dict.fromkeys(texts):
        spelled = re.sub(r"[-\s]+", "_", text.lower())
        if (status := next((status for status in STATUSES if status == spelled), None)) is None:
            raise CellError(text, f"is none of {', '.join(STATUSES)}")
        found[text] = status
    return found


def sequences(texts: Sequence[str]) -> dict[str, tuple[str, ...]]:
    found = {}
    for text in dict.fromkeys(texts):
        try:
            found[text] = () if text.lower() in ("none", "-") else actions.checked(re.findall(r"\w+", text))
        except ValueError as error:
            raise CellError(text, f"is not a sequence: {error}") from None
    return found
