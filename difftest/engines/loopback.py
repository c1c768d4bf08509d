"""Keep torch's TCP stores on loopback. Whatever host it is given, a store's server listens on every interface."""

from __future__ import annotations

import importlib
import socket
from typing import Any

from difftest.observe.wrapping import wrap

_POSITIONAL = ("host_name", "port", "world_size", "is_master")
_shared_ports: set[int] = set()


def confine_tcp_stores(*modules: str) -> None:
    """Make the stores that these modules and torch's rendezvous create listen only on the host that they name."""
    for name in (*modules, "torch.distributed.rendezvous"):
        wrap(importlib.import_module(name), "TCPStore", _on_its_host)


def _on_its_host(original: Any, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
    # A second multi-tenant store on a port joins the server that the first one started.
    joins = given.get("multi_tenant") and given["port"] in _shared_ports
    if not given.get("is_master") or given.get("master_listen_fd") is not None or joins:
        return original(*args, **kwargs)
    host = given["host_name"]
    listener = socket.create_server((host, given["port"]), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = listener.getsockname()[1]
    if given.get("multi_tenant"):
        _shared_ports.add(port)
    given |= {"port": port, "master_listen_fd": listener.detach()}
    return original(*(given.pop(name) for name in _POSITIONAL[: len(args)]), *args[len(_POSITIONAL) :], **given)
