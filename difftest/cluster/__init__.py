"""Run cases as tasks on a Ray cluster, with no shared file system.

`Cluster` starts `driver`, the only local process that imports Ray. It submits each run as a `node.run` task.
"""

from difftest.cluster.cluster import Cluster, usable_address
from difftest.cluster.task_options import TaskOptions

__all__ = ["Cluster", "TaskOptions", "usable_address"]
