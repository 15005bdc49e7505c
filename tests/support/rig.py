"""A real node with no executor, for tests of building and measuring."""

from contextlib import ExitStack, closing

from farm.records.candidate import Candidate
from farm.records.device import DeviceType
from farm.records.job import MeasureJob
from farm.records.measurement import Measurement
from farm.spec.loading import load_kernel
from farm.spec.problem import Problem
from farm.tuning.race import search_plan
from farm.tuning.workloads import make_workload
from farm.workers.data import DataMaker
from farm.workers.node import Node
from farm.workers.scratch import Scratch


class Rig(ExitStack):
    def __init__(self, spec, shape=None, environment=None, emulate=None):
        super().__init__()
        with ExitStack() as failing:
            failing.callback(self.close)
            self._open(spec, shape, environment, emulate)
            failing.pop_all()

    def _open(self, spec, shape, environment, emulate):
        kernel = load_kernel(spec)
        self.problem = Problem(kernel, kernel.shapes(shape)[0])
        self.folder = folder = self.enter_context(closing(Scratch())).path
        self.node = self.enter_context(closing(Node(kernel.target, folder, environment, emulate=emulate)))
        report = self.node.report()
        assert not report.problems, report.problems
        self.model = DeviceType(report.devices[0], report.toolchain)
        self.space = self.problem.space(self.model)
        with closing(DataMaker(folder)) as maker:
            self.workload = make_workload(self.problem, maker).workload

    def build(self, *transforms, **config):
        candidate = Candidate.of(self.space.default | config, transforms)
        return self.node.build(self.problem.build_job(candidate, self.model))

    def measure(self, *builds, plan=None):
        baseline = None if self.problem.kernel.has_reference else self.build()
        job = MeasureJob(self.workload, builds, plan or search_plan(None), baseline)
        return self.node.measure(job, self.model.device)

    def check(self, build, device=None) -> Measurement:
        """One checked call, with no timing."""
        return self.node.measure(MeasureJob(self.workload, (build,), None), device or self.model.device)[0]

    def trial(self, *transforms, **config):
        built = self.build(*transforms, **config)
        return built if isinstance(built, Measurement) else self.measure(built)[0]
