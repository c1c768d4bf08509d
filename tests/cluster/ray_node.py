"""One Ray node on loopback, which lasts until its standard input ends: ray_node.py FOLDER GPUS [HEAD_ADDRESS].

`ray start` will not do. Even with the dashboard and usage statistics off, it starts a process that asks the clouds'
metadata addresses where it is, and reports to Ray's makers that statistics are off.
"""

import sys

from ray._private.node import Node
from ray._private.parameter import RayParams


class Quiet(Node):
    def start_api_server(self, **options):
        """That process."""


def main(folder, gpus, head=None):
    quick_to_notice_a_loss = {"health_check_period_ms": 500, "health_check_failure_threshold": 3}
    params = RayParams(
        node_ip_address="127.0.0.1",
        gcs_address=head,
        temp_dir=folder,
        num_cpus=1,
        num_gpus=int(gpus),
        resources={"TPU": 0},  # or else a machine with TPUs asks its cloud about them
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
