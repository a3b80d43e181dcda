"""A cluster whose workers Ray's real autoscaler starts and removes, as further nodes on the head's loopback."""

import json
import sys

from tests.e2e.harness import BIN
from tests.e2e.ray_cluster import RayCluster

_FAKE_PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
_HEAD_ID = "f" * 51 + "0" * 5
_HEAD_TYPE = "ray.head.default"
"""The fake provider gives the head this type and that id."""
_OBJECT_STORE_BYTES = 128 << 20
_EMPTY_LISTS = (
    *("cluster_synced_files", "initialization_commands", "setup_commands", "head_setup_commands"),
    *("worker_setup_commands", "head_start_ray_commands", "worker_start_ray_commands"),
)


class AutoscaledCluster(RayCluster):
    """Each worker type has one node at most, with a resource and a cache folder of the type's name.

    Ray's own `AutoscalingCluster` would stop every Ray process on the machine, and needs a file that the wheel lacks.
    """

    def start_head(self, head_labels, labels_by_type, idle_timeout_s):
        node_types = {_HEAD_TYPE: {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0}}
        for name, labels in labels_by_type.items():
            node_types[name] = {
                "resources": {"CPU": 1, name: 1, "object_store_memory": _OBJECT_STORE_BYTES},
                "labels": {"kvgrid/subdir": name, **labels},
                "node_config": {},
                "min_workers": 0,
                "max_workers": 1,
            }
        provider = {"type": "external", "module": _FAKE_PROVIDER, "head_node_id": _HEAD_ID, "launch_multiple": True}
        provider |= {"use_node_id_as_ip": True, "disable_node_updaters": True, "disable_launch_config_check": True}
        config = {
            "cluster_name": "kvgrid",
            "provider": provider,
            "available_node_types": node_types,
            "head_node_type": _HEAD_TYPE,
            "max_workers": len(labels_by_type),
            "idle_timeout_minutes": idle_timeout_s / 60,
            "upscaling_speed": 1.0,
            "file_mounts": {},
            **{name: [] for name in _EMPTY_LISTS},
        }
        config_file = self.directory / "autoscaler.json"
        config_file.write_text(json.dumps(config))
        self.environment |= {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": _HEAD_ID,
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        }
        labels = ",".join(f"{key}={value}" for key, value in {"kvgrid/subdir": "head", **head_labels}.items())
        command = [BIN / "ray", "start", "--head", "--block", "--node-ip-address=127.0.0.1", f"--labels={labels}"]
        command += ["--num-cpus=1", "--num-gpus=0", f"--object-store-memory={_OBJECT_STORE_BYTES}"]
        command += [f"--autoscaling-config={config_file}", "--min-worker-port=0", "--max-worker-port=0"]
        self._start(self.head, "head", [*command, "--disable-usage-stats"], "Ray runtime started")

    def drive(self, code):
        """Runs Python as another user of the cluster."""
        start = "import ray; ray.init('127.0.0.1:6379', namespace='others')\n"
        result = self.run(sys.executable, "-c", start + code, timeout=240)
        assert result.returncode == 0, result.stderr
