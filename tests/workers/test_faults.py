"""Each way in which a C candidate can go wrong, on a real node."""

import concurrent.futures
import contextlib
import time

import psutil
import pytest

from farm.records.job import SamplingPlan
from tests.support.kernel_specs import FAULTS, faulty_spec
from tests.support.project import matching, wait_until
from tests.support.rig import Rig


@pytest.fixture(scope="module")
def rig(module_project):
    with Rig(faulty_spec(module_project), environment=module_project.env) as rig:
        yield rig


@pytest.mark.parametrize("fault", FAULTS)
def test_gets_its_status(rig, module_project, fault):
    status, cause = FAULTS[fault]
    measurement = rig.trial(FAULT=fault)
    assert measurement.status == status, measurement.error
    assert cause in measurement.error if cause else measurement.time_ms > 0.9
    # What may stay is the fork server and one idle builder.
    wait_until(lambda: len(module_project.processes()) <= 2, 5, "the candidate's processes to end")


def test_among_interleaved_builds_only_the_guilty_fail(rig):
    faults = ("none", "later_crash", "floods", "alters_input", "works_once", "hangs")
    measurements = rig.measure(*(rig.build(FAULT=fault) for fault in faults), plan=SamplingPlan(5, 5, 1000, 0))
    assert [each.status for each in measurements] == [FAULTS[fault][0] for fault in faults]


@pytest.mark.parametrize("fault", ["half", "slightly_off", "not_a_number"])
def test_without_a_reference_the_default_judges(project, fault):
    with Rig(faulty_spec(project, reference=None)) as rig:
        assert (rig.trial().status, rig.trial(FAULT=fault).status) == ("ok", "wrong_result")


@pytest.mark.parametrize(("fault", "cause"), [("half", "y[500] was not written"), ("not_a_number", "y[7] is NaN")])
def test_a_default_that_is_plainly_wrong_is_no_reference(project, fault, cause):
    with Rig(faulty_spec(project, [fault], reference=None)) as rig:
        measurement = rig.trial()
    assert measurement.status == "wrong_result"
    assert cause in measurement.error


@pytest.mark.parametrize("thaws", [False, True])
def test_a_frozen_sandbox_is_not_the_candidates_fault(project, thaws):
    spec = project.spec(params={"MICROSECONDS": [50_000]}, measure={"timeout_s": 0.5})
    with Rig(spec, environment=project.env) as rig, concurrent.futures.ThreadPoolExecutor(1) as pool:
        measuring = pool.submit(rig.measure, rig.build(), plan=SamplingPlan(8, 8, 1000, 0))
        (child,) = wait_until(
            lambda: matching(project.processes(), lambda each: any("timer.so" in m.path for m in each.memory_maps()))
        )
        time.sleep(0.1)
        child.suspend()
        if thaws:
            time.sleep(0.1)
            with contextlib.suppress(psutil.NoSuchProcess):
                child.resume()
        (measurement,) = measuring.result()
    assert (measurement.status, max(measurement.samples_ms) < 95) == ("ok", True)
