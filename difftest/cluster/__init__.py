"""Run cases as tasks on a Ray cluster, with no shared file system.

`Cluster` starts `driver`, the only process here that imports Ray. It hands each run to `node.run` on some node.
"""

from difftest.cluster.cluster import Cluster, usable_address
from difftest.cluster.task_options import TaskOptions

__all__ = ["Cluster", "TaskOptions", "usable_address"]
