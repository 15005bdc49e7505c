from farm.records.device import Device, NodeReport
from farm.targets import TARGETS
from farm.workers.executors.placement import Placement, declared_share


def gpu(name, index=0, driver="580"):
    return Device("cuda", name, "sm_86", driver, 1, {}, index=index, uid=f"bus{index}")


def cpu(name):
    return Device("cpu", name, "x86_64 avx2", "", 1, {})


def summary(target, *reports):
    pools = Placement(TARGETS[target], reports).pools.values()
    return sorted(
        (pool.device_type.device.name, pool.device_type.toolchain, pool.devices, pool.build_slots) for pool in pools
    )


def test_any_node_with_the_toolchain_builds_for_a_gpu():
    assert summary(
        "cuda",
        NodeReport("no gpu", 32, "13.0", ()),
        NodeReport("mixed", 4, "13.0", (gpu("A"), gpu("A", 1), gpu("B", 2))),
        NodeReport("no compiler", 8, None, (gpu("B"),)),
    ) == [("A", "13.0", 2, 36), ("B", "13.0", 2, 36)]


def test_another_driver_is_another_model():
    nodes = [NodeReport(driver, 1, "13.0", (gpu("A", driver=driver),)) for driver in ("580", "590")]
    assert summary("cuda", *nodes) == [("A", "13.0", 1, 2)] * 2


def test_c_is_built_only_on_the_same_cpu_with_the_same_compiler():
    assert summary(
        "c",
        NodeReport("1", 4, "gcc", (cpu("Zen"),)),
        NodeReport("2", 8, "gcc", (cpu("Zen"),)),
        NodeReport("3", 2, "gcc", (cpu("Xeon"),)),
        NodeReport("4", 1, "clang", (cpu("Zen"),)),
        NodeReport("5", 1, None, (cpu("Zen"),)),
    ) == [("Xeon", "gcc", 1, 2), ("Zen", "clang", 1, 1), ("Zen", "gcc", 2, 12)]


def test_an_opencl_gpu_counts_against_the_nodes_gpus_and_not_its_cpus():
    devices = [Device("opencl", "A", "", "", 1, {}, index=index, uid=f"opencl-{index}") for index in range(4)]
    report = NodeReport("node", 8, "driver", (*devices, Device("opencl", "PoCL", "", "", 1, {})))
    assert summary("opencl", declared_share(report, cores=1, gpu_ids="012")) == [
        ("A", "driver", 3, 1),
        ("PoCL", "driver", 1, 1),
    ]
