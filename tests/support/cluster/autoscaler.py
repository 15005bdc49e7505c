"""Ray's own autoscaler on its fake node provider, which starts each node as processes beside the head."""

import json
from collections.abc import Mapping
from pathlib import Path

_PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
HEAD_ID = "f" * 51 + "00000"  # which the provider expects of the head


def write_config(path: Path, groups: Mapping[str, tuple[Mapping[str, float], int]], idle_s: float) -> None:
    """`groups` has each node group's resources and its most nodes. All begin with none."""
    memory = {"object_store_memory": 100_000_000}
    types = {
        name: {"resources": {**its, **memory}, "node_config": {}, "min_workers": 0, "max_workers": most}
        for name, (its, most) in groups.items()
    }
    # As an external provider, since Ray's wheel lacks the defaults that it would load for `fake_multinode`.
    provider = {"type": "external", "module": _PROVIDER, "head_node_id": HEAD_ID}
    flags = "use_node_id_as_ip disable_node_updaters disable_launch_config_check launch_multiple"
    commands = "initialization setup head_setup worker_setup head_start_ray worker_start_ray"
    config = {
        "cluster_name": "fake",
        "max_workers": sum(most for _, most in groups.values()),
        "provider": provider | dict.fromkeys(flags.split(), True),
        "available_node_types": {"ray.head.default": {"resources": {}, "node_config": {}, "max_workers": 0}, **types},
        "head_node_type": "ray.head.default",
        "upscaling_speed": 10,
        "idle_timeout_minutes": idle_s / 60,
        "file_mounts_sync_continuously": False,
        **{name: {} for name in ("auth", "docker", "file_mounts")},
        **{name: [] for name in ("cluster_synced_files", "rsync_exclude", "rsync_filter")},
        **{f"{name}_commands": [] for name in commands.split()},
    }
    path.write_text(json.dumps(config))


def environment(version: int = 2) -> dict[str, str]:
    """Of the head. Ray would take 15 s to notice that a node has gone."""
    own = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1", "RAY_enable_autoscaler_v2": str(version - 1)}
    own |= {"RAY_health_check_period_ms": "1000", "RAY_health_check_failure_threshold": "3"}
    return own | ({"RAY_CLOUD_INSTANCE_ID": HEAD_ID} if version == 2 else {})
