"""Which OpenCL devices are used. The versions are those that two builds of PoCL report on a Zen 5."""

from types import SimpleNamespace

import pyopencl
import pytest

from farm.records.errors import FarmError
from farm.targets.opencl import platforms


def platform(cpu, version):
    about = {"version": f"OpenCL 3.0 PoCL HSTR: pthread-x86_64-pc-linux-gnu-{cpu}", "driver_version": version}
    device = SimpleNamespace(available=True, compiler_available=True, type=pyopencl.device_type.CPU, **about)
    return SimpleNamespace(get_devices=lambda: [device])


def test_a_pocl_that_does_not_know_the_cpu_is_no_device(monkeypatch):
    found = [platform("generic", "3.0-rc2")]
    monkeypatch.setattr(pyopencl, "get_platforms", lambda: found)
    with pytest.raises(FarmError, match=r"PoCL 3\.0-rc2 is too old .* pocl-opencl-icd"):
        platforms.handles.__wrapped__()
    found.append(platform("skylake-avx512", "3.1+debian"))
    assert [each.driver_version for each in platforms.handles.__wrapped__()] == ["3.1+debian"]
