"""The transforms' names, in the order of a policy's outputs, and the rules that a sequence must keep."""

import difflib
from collections.abc import Iterable, Mapping, Sequence

MAX_STEPS = 6

# A sequence takes at most one transform from each group.
GROUPS: Mapping[str, tuple[str, ...]] = {
    "vec_ld": ("vec_ld",),
    "vec_st": ("vec_st",),
    "load hint": ("cache_cs", "cache_cg", "cache_ca", "cache_cv"),
    "store hint": ("st_cache_cs", "st_cache_wt", "st_cache_wb"),
    "budget": ("maxnreg_32", "maxnreg_64", "maxnreg_128", "maxnreg_255"),
    "reorder": ("reorder_cp", "reorder_il", "reorder_lf", "reorder_sl"),
    "prefetch": ("prefetch_L1", "prefetch_L2"),
    "split_ld": ("split_ld",),
}
GROUP_OF = {name: group for group, names in GROUPS.items() for name in names}
TRANSFORMS = tuple(GROUP_OF)
STOP = "stop"
ACTIONS = (*TRANSFORMS, STOP)
# These only annotate, so it makes no difference where in a sequence they stand.
_UNORDERED = ("load hint", "store hint", "budget")
ORDERED_GROUPS = tuple(group for group in GROUPS if group not in _UNORDERED)


def allowed_after(sequence: Sequence[str], names: Iterable[str] = TRANSFORMS) -> list[str]:
    used = {GROUP_OF[name] for name in sequence}
    return [name for name in names if GROUP_OF[name] not in used] if len(sequence) < MAX_STEPS else []


def canonical(sequence: Iterable[str]) -> tuple[str, ...]:
    """One spelling for the sequences that differ only in where the annotating transforms stand."""
    return tuple(sorted(sequence, key=lambda name: TRANSFORMS.index(name) if GROUP_OF[name] in _UNORDERED else -1))


def checked(words: Sequence[str]) -> tuple[str, ...]:
    """A user's sequence, in any letter case and perhaps ending in `stop`. Raises ValueError with what is wrong."""
    known = {name.lower(): name for name in TRANSFORMS}
    sequence: list[str] = []
    for word in words[:-1] if words and words[-1].lower() == STOP else words:
        if (name := known.get(word.lower())) is None:
            close = difflib.get_close_matches(word, TRANSFORMS, 1)
            hint = f"did you mean {close[0]}?" if close else f"choose from {', '.join(TRANSFORMS)}"
            raise ValueError(f"{word!r} is not a transform; {hint}")
        if rivals := [earlier for earlier in sequence if GROUP_OF[earlier] == GROUP_OF[name]]:
            raise ValueError(f"{name} cannot follow {rivals[0]}: a sequence takes one transform of each group, once")
        sequence.append(name)
    if len(sequence) > MAX_STEPS:
        raise ValueError(f"a sequence has at most {MAX_STEPS} transforms, not {len(sequence)}")
    return tuple(sequence)
