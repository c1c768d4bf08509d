"""Watch the sockets on which the processes of a test listen. Nothing here connects to one."""

import contextlib
import ipaddress
import threading

import psutil


def listening(processes):
    """Return the (address, port) of each TCP socket on which one of the processes listens."""
    found = set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # it has exited, or is exiting
            found |= {tuple(c.laddr) for c in process.net_connections("tcp") if c.status == psutil.CONN_LISTEN}
    return found


def beyond_loopback(addresses):
    parsed = [(address, ipaddress.ip_address(address[0])) for address in sorted(addresses)]
    return [address for address, ip in parsed if not (getattr(ip, "ipv4_mapped", None) or ip).is_loopback]


def listening_beyond_loopback(processes):
    return beyond_loopback(listening(processes))


def family(pid):
    """Return a process and all its descendants."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return [process := psutil.Process(pid), *process.children(recursive=True)]
    return []


@contextlib.contextmanager
def watching_sockets(seconds=0.1):
    """Give the set of every (address, port) on which a descendant of this process is seen to listen in the block.

    It looks every `seconds`, so it also sees a socket that is open only while an engine starts.
    """
    seen, done = set(), threading.Event()

    def watch():
        while not done.wait(seconds):
            seen.update(listening(psutil.Process().children(recursive=True)))

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield seen
    finally:
        done.set()
        thread.join()
