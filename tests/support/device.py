"""For tests that call the driver themselves, in a process of their own."""

import contextlib
import ctypes
import os

import numpy as np

from farm.records.kernel import Arg
from farm.targets.cuda.device_array import DeviceArray
from farm.targets.cuda.libcuda import driver
from farm.workers.sandbox.forkserver import ForkServer
from farm.workers.sandbox.sandbox import Sandbox
from tests.support.project import ROOT

IS_REHEARSAL = "STANDIN_GPUS" in os.environ


def call_in(environment, function, *arguments):
    """A process that has started the driver cannot fork, and the stand-in is found only by a new one."""
    paths = ":".join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))  # `function` is in a test module
    with contextlib.closing(ForkServer([], {"PYTHONPATH": paths, **environment})) as server:
        sandbox = Sandbox(server, show_output=True)
        try:
            return sandbox.call(function, *arguments, timeout_s=240)
        finally:
            sandbox.discard()


def new_stream():
    driver().use_device(0)
    return driver().create_stream()


def to_device(array, gpu=0, stream=0):
    there = DeviceArray(Arg("x", str(array.dtype), shape=array.shape), gpu, stream)
    with driver().visiting(gpu):
        driver().upload(there.address, np.ascontiguousarray(array))
    return there


def to_host(there):
    with driver().visiting(driver().device_of(there.address)):
        driver().download(array := np.empty(there.shape, there.dtype), there.address)
    return array


def pointer(there):
    return ctypes.c_void_p(there.address)
