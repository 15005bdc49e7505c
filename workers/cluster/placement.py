"""Which device models a set of nodes offers, and which nodes can build for each."""

from collections import Counter
from collections.abc import Iterator, Sequence

from records.device import Device, Model, NodeReport
from workers.cluster.messages import Pool
from workers.targets import Target


class Placement:
    def __init__(self, target: Target, reports: Sequence[NodeReport], earlier: "Placement | None" = None) -> None:
        self._target = target
        # A GPU node without compilers borrows those of the fleet, and keeps to them for as long as they last.
        toolchains = Counter(report.toolchain for report in reports if report.toolchain and report.cores)
        self._borrowed: str | None = None
        if toolchains and not target.native:
            kept = earlier._borrowed if earlier else None
            self._borrowed = kept if kept in toolchains else toolchains.most_common(1)[0][0]
        models = [model for report in reports for _, model in self.models(report)]
        models.sort(key=lambda model: model.device.cores)  # the last of each model, with most cores, stands for it
        counts = Counter(model.key for model in models)
        pools = [
            Pool(model, counts[key], sum(report.cores for report in reports if self.can_build(report, model)))
            for key, model in {model.key: model for model in models}.items()
        ]
        self.pools = {pool.model.key: pool for pool in pools if pool.build_slots}

    def models(self, report: NodeReport) -> Iterator[tuple[Device, Model]]:
        """Each of a node's devices that can be built for, with its model."""
        toolchain = report.toolchain if report.cores and report.toolchain else self._borrowed
        if toolchain is not None:
            yield from ((device, Model(device, toolchain)) for device in report.devices)

    def can_build(self, report: NodeReport, model: Model) -> bool:
        same_cpu = any(
            (device.name, device.arch) == (model.device.name, model.device.arch) for device in report.devices
        )
        return report.toolchain == model.toolchain and (same_cpu or not self._target.native)
