"""Policy files: ours, and checkpoints in the Chronos layout. Loading one never runs code from it."""

import copy
import hashlib
import io
import pickle
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from farm.records.atomic import replace_files
from farm.records.errors import FarmError
from farm.records.log import Subject
from farm.search.policy import tokens
from farm.search.policy.chronos import Chronos
from farm.search.policy.network import PolicyNetwork

FORMAT, FORMAT_VERSION = "kernelfarm policy", 1
MAX_BYTES = 256 << 20
_MAX_WEIGHT = 1e9  # beyond it, sums may overflow


@dataclass(frozen=True)
class Policy:
    """A policy's networks, and the record of its training."""

    name: str | None = None  # what trials name it by: its file's name and digest
    network: PolicyNetwork = field(default_factory=PolicyNetwork)
    advisor: Chronos | None = None
    record: Mapping[str, Any] = field(default_factory=dict)  # of its training

    def knows(self, kernel: str) -> bool:
        return tokens.kernel(Subject(kernel)).keys() <= self.network.tokens.keys()

    def objectives(self, kernel: str) -> set[str]:
        """Those of the kernel's tasks that it was trained on. Earlier releases trained on times alone."""
        tasks = self.record.get("trained_on", ())
        return {task.get("objective", "time") for task in tasks if task["kernel"] == kernel} or {"time"}

    def learner(self) -> PolicyNetwork:
        """A network to go on learning with. The policy stays as it is."""
        return copy.deepcopy(self.network)


def _unpickled(content: bytes) -> Any:
    if content.startswith(b"PK"):  # torch itself does not check the archive's checksums
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES or archive.testzip():
                raise zipfile.BadZipFile
    with warnings.catch_warnings(action="ignore"):
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


def _fill(network: nn.Module, weights: Any, layout: str) -> None:
    wanted = network.state_dict()
    if not isinstance(weights, Mapping):
        raise ValueError(f"it lacks the weights of {layout}")
    if odd := sorted(map(str, wanted.keys() ^ weights.keys())):
        raise ValueError(f"it does not have the layers of {layout}: they differ in {', '.join(odd[:4])}")
    for name, tensor in weights.items():
        if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point() or tensor.shape != wanted[name].shape:
            raise ValueError(f"its {name} is not a float tensor of shape {list(wanted[name].shape)}, as in {layout}")
        if tensor.layout != torch.strided or tensor.is_meta or not (tensor.double().abs() < _MAX_WEIGHT).all():
            raise ValueError(f"its {name} has weights that are not finite numbers")
    network.load_state_dict(weights)


def _policy(name: str, saved: Any) -> Policy:
    if isinstance(saved, dict) and "policy" in saved and "format_version" not in saved:
        _fill(advisor := Chronos(), saved["policy"], "the Chronos layout")
        return Policy(name, advisor=advisor)
    if not isinstance(saved, dict) or saved.get("format") != FORMAT:
        raise ValueError("it is neither a kernelfarm policy nor a checkpoint in the Chronos layout")
    if not isinstance(version := saved.get("format_version"), int) or version != FORMAT_VERSION:
        raise ValueError(
            f"it has format version {str(version)[:20]}, and this release reads {FORMAT_VERSION}; upgrade kernelfarm"
        )
    names, record = saved.get("tokens"), saved.get("record")
    if not isinstance(names, list) or len({name for name in names if isinstance(name, str)}) != len(names):
        raise ValueError("its list of tokens is damaged")
    _fill(network := PolicyNetwork(names), saved.get("weights"), "a kernelfarm policy")
    return Policy(name, network, record=record if isinstance(record, dict) else {})


def load(path: Path) -> Policy:
    def refusal(cause: object) -> FarmError:
        return FarmError(f"cannot use the policy {path}: {cause}. `farm train` writes one.")

    try:
        if not path.is_file():
            raise refusal("it is not a regular file" if path.exists() else "it does not exist")
        if path.stat().st_size > MAX_BYTES:
            raise refusal(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
        content = path.read_bytes()
    except OSError as error:
        raise refusal(error.strerror) from None
    try:
        saved = _unpickled(content)
    except Exception as error:  # damaged bytes raise errors of many kinds
        carries_code = isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error)
        raise refusal(
            "it carries code, or objects other than tensors and plain values, and none of it was run"
            if carries_code
            else "it is truncated, damaged, or not a torch file of tensors and plain values"
        ) from None
    try:
        return _policy(name_of(path, content), saved)
    except ValueError as error:
        raise refusal(error) from None


def name_of(path: Path, content: bytes) -> str:
    return f"{path.name}@{hashlib.sha256(content).hexdigest()[:12]}"


def save(path: Path, network: PolicyNetwork, record: Mapping[str, Any]) -> str:
    """A reader finds the old file or the new one, whole, whenever this is cut short. Returns the policy's name."""
    header = {"format": FORMAT, "format_version": FORMAT_VERSION, "record": dict(record)}
    torch.save(header | {"tokens": list(network.tokens), "weights": network.state_dict()}, buffer := io.BytesIO())
    try:
        replace_files({path: buffer.getvalue()})
    except OSError as error:
        raise FarmError(f"cannot write {path}: {error.strerror}; check --to") from None
    return name_of(path, buffer.getvalue())
