"""`farm check SPEC`: builds and checks a spec's configs on this machine, as `farm run` does one. Stores nothing."""

import os
import random
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from farm.records.candidate import Shape, Value, assignments
from farm.records.job import Build
from farm.results.source_lines import Place, SourceLines
from farm.results.verdicts import CheckReport, Finding, Verdict, kind_of, none_fits
from farm.search.space import Space
from farm.spec.loading import load_kernel
from farm.targets.cuda.ptxas import PTX
from farm.targets.selection import arch_to_check, emulated_arch
from farm.text.formatting import gist
from farm.tuning.single_config import Checked, LocalRun, local_run

_EXCLUDED = re.compile(r"static.assert|#error", re.IGNORECASE)
_TOO_LARGE = re.compile(r"uses too much (shared|local) ")
_LACKING = re.compile(r"the emulator (lacks|takes no)")
_COMPILERS_PLACE = re.compile(r"([^\s:(]+)[:(](\d+)[:)]")
_KINDS = {"wrong_result": "result", "compile_error": "compile", "launch_error": "launch"}


def sample_of(space: Space, most: int) -> tuple[list[dict[str, Value]], str | None]:
    """The default first, and the same in each run. With it comes what to say if that is not the whole space."""
    if space.size(most) is not None:
        return [dict(space.default), *(each for each in space if each != space.default)], None
    generator, chosen = random.Random(0), {tuple(space.default.items()): dict(space.default)}
    for _ in range(20 * most):
        if len(chosen) < most:
            chosen.setdefault(tuple((config := space.sample(generator)).items()), config)
    whole = f"its {count}" if (count := space.count()) else "its many"
    return list(chosen.values()), f"checked a sample of {len(chosen)} of {whole} configs; --configs sets how many"


def _finding(run: LocalRun, checked: Checked) -> Finding:
    result, error = checked.measurement, checked.measurement.error or ""
    if result.status == "ok":
        return Finding()
    if result.conditions.get("misfit") or _TOO_LARGE.search(error):
        return Finding("does_not_fit", reason=gist(error))
    if _LACKING.search(error):
        return Finding("unchecked", reason=error)
    kind, places = kind_of(error) or _KINDS.get(result.status, result.status), list[Place]()
    own = {Path(each).name: str(each) for each in run.problem.kernel.files}
    if result.status == "compile_error":
        named = _COMPILERS_PLACE.findall(error := gist(error))
        places = [Place(own[Path(file).name], int(line)) for file, line in named if Path(file).name in own]
        if _EXCLUDED.search(error):
            return Finding("excluded", None, error, places)
    elif "PTX line" in error:  # only a build with line information can say where that is
        again = run.check(checked.config, (), with_lines=True)
        if isinstance(again.build, Build) and "PTX line" in (again.measurement.error or ""):
            lines = SourceLines(again.build.files[PTX].decode(), lambda path: own.get(Path(path).name))
            error, places = lines.located(again.measurement.error or "")
    return Finding("fault", kind, error, places)


def _findings(run: LocalRun, configs: list[dict[str, Value]]) -> list[Finding]:
    if run.problem.kernel.has_reference:
        return [_finding(run, run.check(config, ())) for config in configs]
    # With no reference, a config that runs soundly is the judge, and another if most contradict that one.
    findings: dict[int, Finding] = {}
    best: dict[int, Finding] | None = None
    for judge, config in enumerate(configs):
        if best is not None and best[judge].kind != "result":
            continue
        run.space.default = config
        if (own := _finding(run, run.check(config, ()))).status != "ok":
            findings[judge] = own
            continue
        judged = {
            at: own if at == judge else findings.get(at) or _finding(run, run.check(other, ()))
            for at, other in enumerate(configs)
        }
        findings |= {at: each for at, each in judged.items() if each.status != "ok" and each.kind != "result"}
        agreeing = sum(each.status == "ok" for each in judged.values())
        is_second = best is not None
        if best is None or agreeing > sum(each.status == "ok" for each in best.values()):
            best = judged
        if is_second or 2 * agreeing >= len(configs) - len(findings):
            break
    return [(best or findings)[at] for at in range(len(configs))]


def devices_for(path: Path, given: list[str]) -> list[str | None]:
    """With none, the emulator if the spec's target has one. A device that cannot be is refused before any is used."""
    target = load_kernel(path).target
    for each in given:
        emulated_arch(each, target)
    return [*dict.fromkeys(given)] or [f"emulator:{arch_to_check(None)}" if target.emulator_module else None]


def check_spec(
    path: Path, shape: Shape | None, device: str | None, most_configs: int, note: Callable[[str], None]
) -> CheckReport:
    """At every shape that `shape` picks."""
    report = CheckReport()
    for its_shape in load_kernel(path).shapes(shape):
        with local_run(path, [], its_shape, device, note, show_output=False) as run:
            configs, sampled = sample_of(run.space, most_configs)
            with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
                list(pool.map(run.build, configs))  # for the cache
            findings, name = _findings(run, configs), run.problem.kernel.spec.name
            subject = (name, run.problem.shape, run.device.name)
            report.verdicts += [Verdict(*subject, *pair) for pair in zip(configs, findings, strict=True)]
            if finding := none_fits(findings, run.device.name):
                report.verdicts.append(Verdict(*subject, None, finding))
            report.notes += [f"{name} {assignments(its_shape)}: {sampled}"] if sampled else []
    return report
