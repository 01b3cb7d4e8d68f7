import accl_peer
import pytest


@pytest.fixture
def alone():
    with accl_peer.init(accl_peer.Cluster.local(1, timeout=60), 0) as world:
        yield world
