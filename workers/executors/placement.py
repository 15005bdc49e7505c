"""Which device models a set of nodes offers, and which nodes can build for each."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence

from farm.records.device import Device, DeviceType, NodeReport
from farm.workers.executors.messages import Pool
from farm.workers.target import Target


def declared_share(report: NodeReport, cores: int, gpu_ids: Sequence[str]) -> NodeReport:
    """A cluster's node gives what it has declared to Ray: a head with `--num-cpus 0` gives no core.

    `gpu_ids` has Ray's id for each GPU that it hands out there, in the driver's order.
    """
    gpus = [device for device in report.devices if device.is_gpu]
    others = [dataclasses.replace(each, cores=min(each.cores, cores)) for each in report.devices if not each.is_gpu]
    ids = {device.uid: gpu_ids[device.index] for device in gpus if device.index < len(gpu_ids)}
    lacking = [name for name, its, most in (("GPU", gpus, gpu_ids), ("CPU", others, cores)) if its and not most]
    return dataclasses.replace(
        report,
        cores=min(cores, report.cores),
        devices=(*(device for device in gpus if device.uid in ids), *others[:cores]),
        problems=(*report.problems, *(f"it declares no {name} to Ray" for name in lacking)),
        gpu_ids=ids,
    )


class Placement:
    """The pools of devices that some nodes offer for a target."""

    def __init__(self, target: Target, reports: Sequence[NodeReport], earlier: "Placement | None" = None) -> None:
        self._target, self._objection = target, target.objection or (lambda toolchain, device: None)
        # A GPU node without compilers borrows those of the cluster, and keeps to them for as long as they last.
        counted = Counter(report.toolchain for report in reports if report.toolchain and report.cores)
        ranked = dict.fromkeys([*(earlier._lent if earlier else ()), *(name for name, _ in counted.most_common())])
        self._lent: list[str] = [] if target.can("native") else [name for name in ranked if name in counted]
        device_types = [device_type for report in reports for _, device_type in self.device_types(report)]
        device_types.sort(
            key=lambda device_type: device_type.device.cores
        )  # the last of each model, with most cores, stands for it
        counts = Counter(device_type.key for device_type in device_types)
        self.pools: dict[str, Pool] = {}
        for key, device_type in {device_type.key: device_type for device_type in device_types}.items():
            if cores := [report.cores for report in reports if report.cores and self.can_build(report, device_type)]:
                self.pools[key] = Pool(device_type, counts[key], sum(cores), len(cores))

    def device_types(self, report: NodeReport) -> Iterator[tuple[Device, DeviceType]]:
        """Each of a node's devices that can be built for, with its model."""
        for device in report.devices:
            if fitting := [name for name in self._toolchains(report) if not self._objection(name, device)]:
                yield device, DeviceType(device, fitting[0])

    def problems(self, report: NodeReport) -> tuple[str, ...]:
        """The node's own, and why no toolchain builds what one of its devices can load."""
        each = ([self._objection(name, device) for name in self._toolchains(report)] for device in report.devices)
        return (*report.problems, *dict.fromkeys(str(its[0]) for its in each if its and all(its)))

    def can_build(self, report: NodeReport, device_type: DeviceType) -> bool:
        same_cpu = any(
            (device.name, device.arch) == (device_type.device.name, device_type.device.arch)
            for device in report.devices
        )
        return report.toolchain == device_type.toolchain and (same_cpu or not self._target.can("native"))

    def _toolchains(self, report: NodeReport) -> list[str]:
        return [*([report.toolchain] if report.cores and report.toolchain else []), *self._lent]
