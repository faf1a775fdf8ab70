"""How the ranks of a process group find each other, and agree on a fresh secret, through PyTorch's store.

Each rank writes a greeting with a random name, and rank 0 answers under that name. So what an earlier process group, or
an earlier attempt of the job, has left in the store is never taken for an answer.
"""

import concurrent.futures
import json
import os
import secrets
import socket
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from .._errors import Code, Error
from .._server import Server
from .._session import Session


def _locality() -> str:
    """The same for processes that can reach each other on loopback."""
    return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")


def _store_host(store: Store) -> str | None:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, TCPStore) else None


def _own_host(store: Store) -> str | None:
    """Where other hosts reach this one. `None` if it is the store's, since they know that better."""
    store_host = _store_host(store)
    if store_host is None:
        return socket.gethostname()
    family, _, _, _, target = socket.getaddrinfo(store_host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # which sends nothing, and only finds the route
        source: str = probe.getsockname()[0]
    return None if source in (target[0], "127.0.0.1") else source


def _start(rank: int, size: int, host: str, answer: dict[str, Any], **options: Any) -> Any:  # noqa: ANN401
    host = f"[{host}]" if ":" in host else host
    return Server.start_async(
        task=f"/job:rank/task:{rank}",
        cluster_size=size,
        meet_at=f"{host}:{answer['port']}",
        secret=answer["secret"],
        transport=os.environ.get("COTERIE_TRANSPORT") or "auto",  # type: ignore[arg-type]
        **options,
    )


def _await_keys(store: Store, keys: dict[int, str], seconds: float) -> list[bytes]:
    """`keys` has the key that each rank writes. It polls, since a store's own wait ignores Ctrl-C and names nobody."""
    until, pause = time.monotonic() + seconds, 0.0005
    while not store.check(list(keys.values())):
        if time.monotonic() > until and (late := [rank for rank, key in keys.items() if not store.check([key])]):
            tasks = [f"/job:rank/replica:0/task:{rank}" for rank in late]
            others = f" and {len(tasks) - 8} more" if len(tasks) > 8 else ""
            message = f"{', '.join(tasks[:8])}{others} did not join the process group within {seconds:g} s"
            raise Error(Code.deadline_exceeded, message, tasks[0])
        time.sleep(pause := min(2 * pause, 0.05))
    return [store.get(key) for key in keys.values()]


def _host_meeting(store: Store, size: int, seconds: float) -> Server:
    keys = {rank: f"greeting/{rank}" for rank in range(1, size)}
    greetings = [json.loads(text) for text in _await_keys(store, keys, seconds)] if keys else []
    here = _locality()
    local = all(greeting["locality"] == here for greeting in greetings)
    host = "127.0.0.1" if local else os.environ.get("COTERIE_ADVERTISE") or _own_host(store)
    both_families = not local and socket.has_dualstack_ipv6()
    bound = "127.0.0.1" if local else "::" if both_families else "0.0.0.0"

    # The others need the port before the server has started. A socket that is bound but does not listen keeps it.
    with socket.socket(socket.AF_INET6 if both_families else socket.AF_INET) as keeper:
        keeper.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        keeper.bind((bound, 0))
        answer = {"host": host, "port": keeper.getsockname()[1], "secret": secrets.token_hex(32), "local": local}
        started = _start(0, size, bound, answer, connect_timeout=seconds)
        try:
            answered: set[str] = set()
            while not started.done():
                for name in {greeting["name"] for greeting in greetings} - answered:
                    store.set(f"answer/{name}", json.dumps(answer))
                    answered.add(name)
                if not concurrent.futures.wait([started], 0.05).done:
                    greetings = [json.loads(store.get(key)) for key in keys.values()]
            server: Server = started.result()
        finally:
            started.cancel()
    return server


def _attend_meeting(store: Store, rank: int, size: int, seconds: float) -> Server:
    name = secrets.token_hex(8)
    store.set(f"greeting/{rank}", json.dumps({"name": name, "locality": _locality()}))
    answer = json.loads(_await_keys(store, {0: f"answer/{name}"}, seconds)[0])
    store.delete_key(f"answer/{name}")
    options: dict[str, Any] = {"connect_timeout": seconds}
    if not answer["local"]:  # the meeting's host may be a name for loopback here
        options["listen"] = "[::]:0" if socket.has_dualstack_ipv6() else "0.0.0.0:0"
        if host := os.environ.get("COTERIE_ADVERTISE"):
            options["advertise"] = f"[{host}]:0" if ":" in host else f"{host}:0"
    started = _start(rank, size, answer["host"] or _store_host(store) or "", answer, **options)
    try:
        server: Server = started.result()
    finally:
        started.cancel()
    return server


def meet(store: Store, rank: int, size: int, timeout: timedelta) -> Session:
    """Ranks that share a host listen on loopback, and otherwise on every interface."""
    seconds = timeout.total_seconds()
    server = _host_meeting(store, size, seconds) if rank == 0 else _attend_meeting(store, rank, size, seconds)
    return server.session()
