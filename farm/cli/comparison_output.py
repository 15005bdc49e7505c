"""What `farm compare` prints for people."""

from collections.abc import Mapping
from typing import Any

from farm.cli.output import title_of
from farm.cli.trial_output import print_rows, usage_cells
from farm.text.configs import config_text
from farm.text.formatting import plain, time_text

_VERDICTS = {
    "faster": "faster, and the difference is real",
    "slower": "slower, and the difference is real",
    "same": "no real difference",
    "unclear": "no real difference was found, but the timings are too noisy to rule out a small one",
}


def _sentence(comparison: Mapping[str, Any], confidence: float) -> str:
    first, second = (f"#{comparison[key] + 1}" for key in ("first", "second"))
    if comparison["verdict"] == "identical":
        return f"{second} and {first} have identical machine code and launches: no difference"
    share = f"{comparison['ratio']:.3f}x the time of {first}"
    if comparison["verdict"] == "estimated":
        return f"{second} is estimated at {share}; only a GPU can tell whether that holds"
    low, high = comparison["interval"]
    interval = f"{confidence:.0%} interval {low:.3f} to {high:.3f}"
    return f"{second} takes {share} ({interval}): {_VERDICTS[comparison['verdict']]}"


def _cells(number: int, config: Mapping[str, Any]) -> dict[str, Any]:
    spread = f" ± {config['spread_ms'] / config['time_ms']:.1%}" if config["spread_ms"] is not None else ""
    return {
        "": f"#{number}",
        "status": config["status"],
        "time": time_text(config["time_ms"]) + spread,
        **usage_cells(config),
        "config": config_text(config["config"], config["transforms"]),
    }


def print_comparison(found: Mapping[str, Any]) -> None:
    rounds = f", in {found['rounds']} rounds" * bool(found["rounds"])
    print(plain(f"{title_of(found)} ({found['evidence']}{rounds})"))
    print_rows([_cells(number, config) for number, config in enumerate(found["configs"], 1)])
    if found["comparisons"]:
        print("", *(_sentence(each, found["confidence"]) for each in found["comparisons"]), sep="\n")
