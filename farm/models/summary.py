"""What `farm compile` prints."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from farm.text.formatting import plain, size_text, table, time_text


def _target_line(name: str, target: Mapping[str, Any]) -> str:
    kernels = {step["kernel"]: step["tuned"] for step in target["steps"]}
    batches = list(dict.fromkeys(program["batch"] for program in target["programs"]))
    return (
        f"  {name.partition(':')[0]}, for {target['device']}: {len(target['steps'])} steps"
        + f" for batches of {' and '.join(map(str, batches))}" * (batches != [1])
        + f", {len(kernels)} kernels, {sum(map(bool, kernels.values()))} of them tuned; "
        f"{size_text(target['arena_bytes'])} of tensors, {size_text(target['weights_bytes'])} of weights"
    )


def _int8_lines(record: Mapping[str, Any]) -> list[str]:
    kind = "symmetric" if record["symmetric"] else "asymmetric"
    against = f"error against fp32 on the {record['samples']} calibration samples"
    lines = [f"int8, {kind}, in {record['products']} products; {against}:"]
    for error in record["errors"]:
        relative, largest = (
            "not finite" if each is None else f"{each:.3g}"
            for each in (error["relative_error"], error["largest_error"])
        )
        top = "" if error["same_top_class"] is None else f", the same top class in {error['same_top_class']:.0%}"
        lines.append(f"  {error['output']}: relative {relative}, largest {largest}{top}")
    return lines


def _profile_lines(profile: Mapping[str, Any]) -> list[str]:
    rows = [
        [
            time_text(step["time_ms"]),
            f"{step['share']:.1%}",
            f"{step['gflops']:.1f}" if step["flops"] else "-",
            size_text(step["live_bytes"]),
            step["kernel"],
            f"{step['nodes'][0]} ({' '.join(step['ops'])})"[:100] if step["nodes"] else "",
        ]
        for step in profile["steps"]
    ]
    total = f"{time_text(profile['time_ms'])} on {profile['target']}; peak memory {size_text(profile['peak_bytes'])}"
    return ["", table(("time", "share", "GFLOP/s", "live memory", "kernel", "nodes"), rows), total]


def _ranges(dims: Mapping[str, Mapping[str, int]]) -> list[str]:
    return [
        f"{name}={its['least']}..{its['most']}" + f" in steps of {its['step']}" * (its["step"] > 1)
        for name, its in dims.items()
    ]


def summary(folder: Path, manifest: Mapping[str, Any], profile: Mapping[str, Any] | None) -> str:
    names = dict.fromkeys("".join(name.partition("/")[:2]) for name in ["model.json", *manifest["files"]])
    lines = [f"{folder}: {', '.join(names)}", *(_target_line(*each) for each in manifest["targets"].items())]
    ranges = _ranges(manifest["dims"])
    lines += [f"  for {', '.join([*ranges, *manifest['conditions']])}"] * bool(manifest["dims"])
    if manifest["switch"] is not None:
        switch, ranges = manifest["inputs"][manifest["switch"]]["name"], _ranges(manifest["else_dims"])
        lines += [f"  but where {switch} is 0, for {', '.join(ranges)}"] * bool(ranges)
    lines += _int8_lines(manifest["int8"]) if manifest["int8"] else []
    return plain("\n".join([*lines, *(_profile_lines(profile) if profile else ())]))
