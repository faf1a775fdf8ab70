import contextlib
import socket
import subprocess
import sys
import textwrap
import time

import pytest

import coterie

PATIENCE = 60


@contextlib.contextmanager
def fails(code, *words):
    with pytest.raises(coterie.Error) as caught:
        yield caught
    assert caught.value.code == coterie.Code[code], caught.value
    for word in words:
        assert word in str(caught.value)


def eventually(condition):
    until = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < until
        time.sleep(0.005)


def results(futures):
    return [future.result(PATIENCE) for future in list(futures)]


@contextlib.contextmanager
def kept_port():
    with socket.socket() as keeper:
        keeper.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        keeper.bind(("127.0.0.1", 0))
        yield keeper.getsockname()[1]


def program(text):
    return [sys.executable, "-X", "faulthandler", "-c", "import coterie, numpy as np\n" + textwrap.dedent(text)]


def launch(ranks, *command):
    return [sys.executable, "-m", "coterie", "launch", "-n", str(ranks), *command]


def run(command, timeout=PATIENCE, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(params=["auto", "tcp"])
def transport(request):
    return request.param


@pytest.fixture
def cluster():
    """Makes servers, and a context on them."""
    with contextlib.ExitStack() as stack:

        def make(size=1, transport="auto", **options):
            servers = [stack.enter_context(coterie.Server(transport=transport, **options)) for _ in range(size)]
            spec = {"worker": [server.address for server in servers]}
            return stack.enter_context(coterie.connect(spec, transport=transport)), servers

        yield make


@pytest.fixture
def peers():
    """Makes the sessions of that many peers, all in this process."""
    with contextlib.ExitStack() as stack:

        def make(size, **options):
            spec = {"worker": [f"127.0.0.1:{stack.enter_context(kept_port())}" for _ in range(size)]}
            servers = [coterie.Server(cluster=spec, task=f"/task:{rank}", **options) for rank in range(size)]
            return [stack.enter_context(server.session()) for server in servers]

        yield make


@pytest.fixture
def groups(peers):
    return lambda size, **options: results(session.group_async("all") for session in peers(size, **options))
