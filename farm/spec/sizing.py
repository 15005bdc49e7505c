"""What a spec's dynamic variables decide of a build, as formulas that stay once the config is known."""

import ast
from collections.abc import Iterable, Iterator, Mapping, Sequence

from farm.records.candidate import Config, Value
from farm.records.decision_tree import Box
from farm.records.errors import FarmError
from farm.records.kernel import is_inexact
from farm.records.ranges import WHEN, Sizing
from farm.search.bounds import must_hold
from farm.search.expression import Expression
from farm.search.solver import interval_of
from farm.spec.arguments import Arguments
from farm.spec.folding import folded
from farm.spec.formulas import Formula, integer_limits
from farm.spec.launches import LaunchFormulas

_MAY_BE_REAL = (ast.Div, ast.Pow)
_MOST_ELEMENTS = 2**58  # of a workspace, so that C can count its bytes


def _needs(text: str, least: int, most: int | None = None) -> Iterator[str]:
    """For it to be a whole number within these."""
    yield f"({text}) >= {least}"
    yield from [] if most is None else [f"({text}) <= {most}"]
    nodes = list(ast.walk(Expression(text).tree))
    if any(isinstance(each, _MAY_BE_REAL) or isinstance(getattr(each, "value", 0), float) for each in nodes):
        yield f"({text}) % 1 == 0"


def _argument_numbers(arguments: Arguments) -> Iterator[tuple[str, str, list[str]]]:
    """Each number of the args: its path, its expression, and what must hold for it to be usable."""
    for at, arg in enumerate(arguments.specs.values()):
        for axis, text in enumerate(arg.shape or ()):
            is_scratch = arg.role == "scratch"  # a config may need none, but a buffer cannot be empty
            yield f"args/{at}/shape/{axis}", f"max(1, {text})" if is_scratch else text, [*_needs(text, 1 - is_scratch)]
        if arg.value is not None and arg.dtype is not None:
            needs = [] if is_inexact(arg.dtype) else [*_needs(arg.value, *integer_limits(arg.dtype))]
            yield f"args/{at}/value", arg.value, needs


def _launch_numbers(launch: LaunchFormulas, path: str, arguments: Arguments) -> Iterator[tuple[str, str, list[str]]]:
    for step, formula, least, most in launch.numbers():
        yield f"{path}/geometry/{step}", formula.expression.text, [*_needs(formula.expression.text, least, most)]
    for step, name in launch.tensor_maps():
        for part, text, needs in arguments.maps[name].numbers():
            yield f"{path}/arguments/{step}/{part}", text, needs


def needs_of(
    box: Box, params: Mapping[str, Sequence[Value]], arguments: Arguments, launches: Sequence[LaunchFormulas]
) -> list[Expression]:
    """The conditions that the dynamic variables may break."""
    texts = [need for _, _, needs in _argument_numbers(arguments) for need in needs]
    for arg in (each for each in arguments.specs.values() if each.role == "scratch"):
        texts.append(f"{' * '.join(f'({text})' for text in arg.shape or '1')} <= {_MOST_ELEMENTS}")
    if all(launch.condition.expression.names for launch in launches):  # with no launch, nothing writes the outputs
        texts += [" or ".join(f"({launch.condition.expression.text})" for launch in launches)] * bool(launches)
    for launch in launches:
        when = launch.condition.expression
        own = [need for _, _, needs in _launch_numbers(launch, "", arguments) for need in needs]
        texts += [f"not ({when.text}) or {need}" for need in own] if when.names else own
    needs = [each for each in map(Expression, dict.fromkeys(texts)) if not each.names.isdisjoint(box)]
    ranges = {**{name: interval_of(values) for name, values in params.items()}, **box}
    return [each for each in needs if not (each.names <= ranges.keys() and must_hold(each.tree, ranges))]


def sizing_of(
    box: Box,
    known: Config,
    arguments: Arguments,
    launches: Sequence[LaunchFormulas],
    constraints: Iterable[Expression],
    generated: Mapping[str, str],
) -> Sizing:
    """`known` has the config, the device's limits and the other shape variables. `generated` are the compiler's own."""

    def moves(expression: Expression) -> bool:
        return not expression.names.isdisjoint(box)

    numbers, formulas = list(_argument_numbers(arguments)), dict(generated)
    for at, launch in enumerate(each for each in launches if each.may_run(known, box)):
        numbers += _launch_numbers(launch, f"launches/{at}", arguments)
        if moves(when := launch.condition.expression):
            formulas[f"launches/{at}/{WHEN}"] = folded(when, known, box)
    formulas |= {path: folded(its, known, box) for path, text, _ in numbers if moves(its := Expression(text))}
    parts = (part for each in constraints if moves(each) for part in Expression(folded(each, known, box)).conjuncts())
    return Sizing(formulas, list(dict.fromkeys(part.text for part in parts if not must_hold(part.tree, box))))


def require_static(formulas: Iterable[Formula], box: Box, reason: str) -> None:
    for formula in formulas:
        if used := sorted(formula.expression.names.intersection(box)):
            raise FarmError(f"{formula.key}: it cannot use {used[0]}, which is dynamic, since {reason}")
