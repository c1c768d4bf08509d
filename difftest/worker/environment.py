"""The variables that keep any process of an engine from reporting its use or listening beyond loopback."""

import sys

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
}
