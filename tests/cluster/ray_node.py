"""One Ray node on loopback, which runs until its standard input closes: ray_node.py FOLDER GPUS [HEAD_ADDRESS].

`ray start` is unsuitable. Even with the dashboard and usage statistics off, it starts a process that queries the cloud
providers' metadata addresses, and reports upstream that statistics are off.
"""

import sys

from ray._private.node import Node
from ray._private.parameter import RayParams


class Quiet(Node):
    def start_api_server(self, **options):
        """Do not start the process that the module's docstring describes."""


def main(folder, gpus, head=None):
    quick_to_notice_a_loss = {"health_check_period_ms": 500, "health_check_failure_threshold": 3}
    params = RayParams(
        node_ip_address="127.0.0.1",
        gcs_address=head,
        temp_dir=folder,
        num_cpus=1,
        num_gpus=int(gpus),
        resources={"TPU": 0},  # otherwise a machine with TPUs queries its cloud's metadata
        object_store_memory=200 * 2**20,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        dashboard_agent_listen_port=0,
        min_worker_port=0,
        max_worker_port=0,
        _system_config=None if head else quick_to_notice_a_loss,
    )
    node = Quiet(params, head=head is None)
    print("ready", node.gcs_address, node.node_id, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(*sys.argv[1:])
