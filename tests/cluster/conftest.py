"""A real Ray cluster on loopback, whose nodes share neither folders nor difftest's code with the driver."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from difftest import environments
from difftest.case import Setup


class Node:
    def __init__(self, env, gpus, head):
        self.folder = Path(tempfile.mkdtemp(prefix="r", dir="/tmp"))  # short, because Ray creates sockets in it
        self.scratch = self.folder / "tmp"
        self.scratch.mkdir()
        env = env | {"DIFFTEST_CACHE_DIR": str(self.folder / "cache"), "TMPDIR": str(self.scratch)}
        env.pop("PYTHONPATH", None)
        script = Path(__file__).with_name("ray_node.py")
        self._process = subprocess.Popen(
            [sys.executable, script, self.folder, str(gpus), *filter(None, [head])],
            env=env,
            cwd=self.folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def wait_until_ready(self):
        _, self.address, full_id = next(line for line in self._process.stdout if line.startswith("ready")).split()
        self.id = full_id[:8]

    def lose(self):
        """Kill Ray's processes only. Those that difftest started have to exit by themselves."""
        with contextlib.suppress(psutil.NoSuchProcess):
            own = psutil.Process(self._process.pid)
            services = own.children()
            for process in [own, *services, *(worker for service in services for worker in service.children())]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self._process.communicate()

    def close(self):
        if self._process.returncode is None:
            self.lose()
        shutil.rmtree(self.folder, ignore_errors=True)


class LocalCluster:
    def __init__(self, nodes):
        self._nodes, self.head = nodes, None
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "GITHUB_"))} | {
            "RAY_USAGE_STATS_ENABLED": "0",
            # Without this, Ray finds a machine's address by opening a socket towards a public name server.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            # Other tests load the machine, which must not make Ray kill a worker or time out.
            "RAY_memory_monitor_refresh_ms": "0",
            "RAY_worker_register_timeout_seconds": "180",
            "RAY_agent_register_timeout_ms": "180000",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }

    def add(self, gpus=0, **env):
        node = self._nodes.enter_context(
            contextlib.closing(Node(self.env | env, gpus, self.head and self.head.address))
        )
        node.wait_until_ready()
        self.head = self.head or node
        return node


@pytest.fixture
def cluster():
    """A cluster with a head node. Only the node has vLLM's path and NODE_TOKEN in its environment."""
    vllm = environments.find(Setup(name="vllm", engine="vllm"), consent=lambda question: False, progress=print)
    with contextlib.ExitStack() as nodes:
        made = LocalCluster(nodes)
        made.add(DIFFTEST_VLLM_PYTHON=str(vllm.python), NODE_TOKEN="known-to-the-node-alone")
        yield made
