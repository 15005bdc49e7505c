"""The stand-in driver's modules and launches, which run on the emulator."""

import ctypes
import math
import os
import pickle
import re
import struct
import zlib
from pathlib import Path

import numpy as np
from standin_state import (
    GPUS,
    DriverError,
    device_bytes,
    enqueue,
    handles,
    held,
    injected,
    log,
    memory,
    new,
    put,
    require,
    state,
    u32,
    unsafe,
)

from farm.records.job import Build
from farm.targets.triton.toolchain import resources_of
from ptxopt.emulator.architectures import ARCHITECTURES
from ptxopt.emulator.errors import KernelFaultError, LaunchError, UnsupportedError
from ptxopt.emulator.estimate import estimate_ms
from ptxopt.emulator.layout import offsets
from ptxopt.emulator.program import Program
from ptxopt.file_cache import default_folder
from ptxopt.occupancy import ClusterRules, most_threads
from ptxopt.parser import parse

USUAL_SHARED_BYTES = 48 << 10
COOPERATIVE, CLUSTER_DIMENSION, CLUSTER_SCHEDULING, EARLY_START = 2, 4, 5, 6
COOPERATIVE_LAUNCH_TOO_LARGE, INVALID_CLUSTER_SIZE = 720, 912
_FAULTS = {"misaligned": 716, "out of bounds": 700, "assertion": 710}
settled = {}  # for each launch, the memory that it last left unchanged, and its time


def _runs_here(built):
    """A cubin runs on its own architecture and, unless it is for the `a` variant, on its later minor versions."""
    here, its = int(GPUS[state.contexts[-1] - 1][1][3:]), int(built.rstrip("af"))
    return here == its or (not built.endswith("a") and here > its and here // 10 == its // 10)


def _cubins():
    """Each with its PTX, its resources and what it was built for: those of the farm's builds, and then Triton's own."""
    for path in (default_folder() / "builds").glob("[0-9a-f]" * 32):
        body = path.read_bytes()[32:]
        # The compilers keep other things there too.
        if not body.startswith(pickle.PROTO) or not isinstance(build := pickle.loads(body), Build):
            continue
        for files in (each for each in (build.files, build.support) if "kernel.cubin" in each):
            yield files["kernel.cubin"], files["kernel.ptx"], build.resources, build.command
    for path in Path(os.environ.get("TRITON_CACHE_DIR") or Path.home() / ".triton/cache").glob("*/*.cubin"):
        yield path.read_bytes(), path.with_suffix(".ptx").read_bytes(), None, ""


def _source_of(image):
    """The PTX and the resources of this cubin."""
    section_table, program_table = (struct.unpack_from("<Q", ctypes.string_at(image, 64), at)[0] for at in (40, 32))
    start = ctypes.string_at(image, max(section_table, program_table))
    for cubin, ptx, resources, command in _cubins():
        if cubin.startswith(start):
            require(_runs_here(re.search(r"(?:-arch=|\.target )sm_(\w+)", command + ptx.decode())[1]), 209)
            log("moved", len(cubin))
            log("module", zlib.crc32(cubin))
            return ptx, resources or resources_of(cubin)
    raise DriverError(209)


def cuModuleLoadData(out, image):
    unsafe()
    is_cubin = ctypes.string_at(image, 4) == b"\x7fELF"
    ptx, resources = _source_of(image) if is_cubin else (ctypes.string_at(image), None)
    speed = 2 if re.search(os.environ.get("STANDIN_FAVOURS", "(?!)").encode(), ptx) else 1
    new(out, program=Program(parse(ptx), memory), resources=resources, functions={}, variables={}, speed=speed)


def cuModuleLoadDataEx(out, image, count, options, values):
    cuModuleLoadData(out, image)
    for index in range(u32(count)):  # the sizes of the two logs come back as how much was written
        if ctypes.c_int.from_address(options + 4 * index).value in (4, 6):
            put(values + 8 * index, 0)


def cuModuleUnload(handle):
    module = handles.pop(handle)
    module.program.unload()
    for address in module.variables.values():
        memory.free(address)


def cuModuleGetFunction(out, handle, name):
    module, name = held(handle), ctypes.string_at(name).decode()
    require(name in module.program.module.kernels, 500)
    new(out, module=module, name=name, dynamic_limit=None)


def cuModuleGetGlobal_v2(out, size, handle, name):
    module, name = held(handle), ctypes.string_at(name).decode()
    try:
        content = module.program.variable(name)
    except KeyError:
        raise DriverError(500) from None
    put(out, module.variables.get(name) or module.variables.setdefault(name, memory.adopt(content, name).address))
    put(size, content.size)


def _resources(function):
    """For a module that was loaded as PTX, a driver chooses registers that fit."""
    usual = {"registers": 32, "spill_store_bytes": 0, "spill_load_bytes": 0}
    static = function.module.program.kernel(function.name).static_shared_bytes
    built = function.module.resources
    return built.get("kernels", {}).get(function.name, built) if built else usual | {"shared_bytes": static}


def _limits(function):
    resources, declared = _resources(function), function.module.program.module.kernels[function.name]
    bound = declared.directive("maxntid")
    threads = min(most_threads(resources["registers"]), math.prod(bound.numbers) if bound else 1024)
    return threads, resources["shared_bytes"]


def _architecture():
    return ARCHITECTURES[GPUS[state.contexts[-1] - 1][1]]


def _rules(function):
    return ClusterRules.of(function.module.program.module.kernels[function.name])


def cuFuncGetAttribute(out, attribute, handle):
    rules, values = _rules(held(handle)), dict(enumerate(_limits(held(handle))))
    values |= {3: _resources(held(handle)).get("stack_bytes", 0), 4: _resources(held(handle))["registers"]}
    values |= dict(enumerate((rules.is_needed, *(rules.declared or (0, 0, 0))), start=10))
    require(u32(attribute) in values)
    put(out, values[u32(attribute)], ctypes.c_int)


def _config(address):
    """A CUlaunchConfig, as the first arguments of `_launch`."""
    *sizes, shared, stream, attributes, count = struct.unpack("7IPPI", ctypes.string_at(address, 52))
    given = {key: value for key, *value in struct.iter_unpack("i4x3I52x", ctypes.string_at(attributes, 72 * count))}
    require(given.keys() <= {COOPERATIVE, CLUSTER_DIMENSION, CLUSTER_SCHEDULING, EARLY_START}, 801)
    cluster = tuple(given[CLUSTER_DIMENSION]) if CLUSTER_DIMENSION in given else None
    return tuple(sizes[:3]), tuple(sizes[3:]), shared, stream, cluster, bool(given.get(COOPERATIVE, [0])[0])


def _resident_blocks(function, threads, shared):
    """On one multiprocessor."""
    resources = _resources(function)
    if shared > _dynamic_limit(function):
        return 0
    return _architecture().resident_blocks(threads, resources["registers"], resources["shared_bytes"] + shared)


def _dynamic_limit(function):
    return USUAL_SHARED_BYTES - _limits(function)[1] if function.dynamic_limit is None else function.dynamic_limit


def _cluster_of(function, grid, given):
    cluster = given or _rules(function).declared
    require(not cluster or int(GPUS[state.contexts[-1] - 1][1][3:]) >= 90, INVALID_CLUSTER_SIZE)
    require(not _rules(function).objection(grid, given), INVALID_CLUSTER_SIZE)
    return cluster


def cuOccupancyMaxActiveBlocksPerMultiprocessor(out, handle, threads, shared):
    put(out, _resident_blocks(held(handle), u32(threads), shared), ctypes.c_int)


def cuOccupancyMaxActiveClusters(out, handle, config):
    grid, block, shared, _, cluster, _ = _config(config)
    require(cluster := _cluster_of(held(handle), grid, cluster), INVALID_CLUSTER_SIZE)
    blocks = _resident_blocks(held(handle), math.prod(block), shared) * _architecture().multiprocessors
    put(out, blocks // math.prod(cluster), ctypes.c_int)


def cuOccupancyMaxPotentialClusterSize(out, handle, config):
    rules = _rules(held(handle))
    put(out, math.prod(rules.declared) if rules.declared else rules.most_blocks, ctypes.c_int)


def cuFuncSetAttribute(handle, attribute, value):
    function, most = held(handle), _architecture().shared_kibibytes << 10
    require(u32(attribute) == 8 and u32(value) + _limits(function)[1] <= most)
    function.dynamic_limit = u32(value)


def cuFuncSetCacheConfig(handle, preference):
    require(held(handle) and u32(preference) <= 3)


def cuFuncSetBlockShape(handle):
    held(handle)


def _within_buffer(parameters, extra):
    """Each one's address. ptxas aligns them within the constant bank, where they begin at a multiple of only 16."""
    _, buffer, _, size = struct.unpack("4Q", ctypes.string_at(extra, 32))
    here = int(GPUS[state.contexts[-1] - 1][1][3:])
    start = end = 0x160 if here < 90 else 0x210 if here == 90 else 0x380
    for parameter in parameters:
        end += -end % parameter.alignment
        yield buffer + end - start
        end += parameter.nbytes
    require(ctypes.c_uint64.from_address(size).value == end - start, 701)


def _arguments(declared, pointers, extra):
    places, nbytes = offsets(declared.parameters)
    block, listed = bytearray(nbytes), (ctypes.c_uint64 * len(places)).from_address(pointers or 0)
    sources = list(_within_buffer(declared.parameters, extra) if extra else listed)
    for offset, parameter, source in zip(places, declared.parameters, sources, strict=True):
        block[offset : offset + parameter.nbytes] = ctypes.string_at(source, parameter.nbytes)
    return bytes(block)


def _fingerprint(program):
    contents = [each.content for each in memory.windows.values()]
    return [zlib.crc32(content) for content in contents], id(program)


def _delay(nanoseconds, results):
    """The kernel spins on a clock, and ours is simulated."""
    device_bytes(results, 16).view(np.uint64)[:] = (nanoseconds // 2 * state.is_shared, nanoseconds)
    return nanoseconds / 1e6


def _multiply(size, *addresses):
    a, b, c = (device_bytes(address, 4 * size**2).view(np.float32).reshape(size, size) for address in addresses)
    np.matmul(a, b, out=c)
    return 2 * size**3 / 40e9


def cuLaunchKernel(handle, gx, gy, gz, bx, by, bz, shared, stream, pointers, extra):
    grid, block = tuple(map(u32, (gx, gy, gz))), tuple(map(u32, (bx, by, bz)))
    _launch(grid, block, u32(shared), stream, None, False, handle, pointers, extra)


def cuLaunchKernelEx(config, handle, pointers, extra):
    _launch(*_config(config), handle, pointers, extra)


def _launch(grid, block, shared, stream, cluster, cooperative, handle, pointers, extra):
    function = held(handle)
    program = function.module.program
    arguments = _arguments(program.module.kernels[function.name], pointers, extra)
    if function.name == "kernelfarm_delay":
        return enqueue(lambda: _delay(*struct.unpack("2Q", arguments)), stream)
    if function.name.startswith("kernelfarm_"):  # the checks, whose time and power are nothing beside a candidate's
        return enqueue(lambda: program.kernel(function.name).launch(grid, block, 0, arguments) and 0.0, stream)
    if size := int(os.environ.get("STANDIN_GEMM", 0)):
        return enqueue(lambda: _multiply(size, *struct.unpack("3Q", arguments)), stream)
    kernel, (threads, _), resources = program.kernel(function.name), _limits(function), _resources(function)
    require(min(*grid, *block) > 0 and max(grid[1:]) <= 65535 and math.prod(block) <= 1024 and block[2] <= 64)
    require(shared <= _dynamic_limit(function))
    require(math.prod(block) <= threads, 701)
    architecture, cluster = _architecture(), _cluster_of(function, grid, cluster)
    most = _resident_blocks(function, math.prod(block), shared) * architecture.multiprocessors
    require(not cooperative or math.prod(grid) <= most, COOPERATIVE_LAUNCH_TOO_LARGE)
    log("launch", function.name, stream)

    def work():
        if error := injected("kernel"):
            state.fault = error
            return 0.0
        # A timing repeats one launch many times. Once it no longer changes memory, it need not be run.
        launch, before = (handle, grid, block, shared, cluster, cooperative, arguments), _fingerprint(program)
        unchanged, ms = settled.get(launch, (None, 0.0))
        if unchanged != before:
            try:
                counts = kernel.launch(
                    grid, block, shared, arguments, unwritten=0xFF, cluster=cluster, cooperative=cooperative
                )
            except (KernelFaultError, LaunchError, UnsupportedError) as fault:
                state.fault = next((code for words, code in _FAULTS.items() if words in str(fault)), 719)
                return 0.0
            ms = estimate_ms(architecture, counts, math.prod(block), resources, shared, 0) / function.module.speed
            settled[launch] = before if _fingerprint(program) == before else None, ms
        state.watts = math.prod(block)
        state.millijoules += state.watts * ms
        return ms * (1 + state.is_shared)

    return enqueue(work, stream)
