import os

import pytest
from hypothesis import HealthCheck, settings

from netns_lab import Lab, Layout, scale
from netns_lab.product import Cluster

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


# tests/guest boots a kernel that has the module, and runs these there.
collect_ignore = [] if scale.IS_EMULATED else ["module"]


def pytest_addoption(parser):
    parser.addoption("--histories", type=int, default=1000, help="How many to simulate.")
    parser.addoption("--large", type=int, default=10, help="Nodes in the large simulated cluster.")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name != "unit":
            item.add_marker(pytest.mark.root)
    items.sort(key=lambda item: not item.get_closest_marker("early"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("root") and os.geteuid():
        if os.environ.get("CI"):
            pytest.fail("this test needs root, and CI may not skip it")
        pytest.skip("needs root: run `sudo make test`")


@pytest.fixture(params=[4, 6], ids=["ipv4", "ipv6"])
def family(request):
    return request.param


@pytest.fixture(params=["bpf", "bpf-queue"])
def datapath(request):
    return request.param


@pytest.fixture
def lab():
    """Two nodes, on links that carry whole packets with real checksums. The route is to paris."""
    with Lab(Layout(nodes=2, offloads=False)) as lab:
        yield lab


@pytest.fixture
def paris(lab):
    return lab.nodes[0]


@pytest.fixture
def tokyo(lab):
    return lab.nodes[1]


@pytest.fixture
def cluster(lab):
    """Not started."""
    return Cluster(lab)


@pytest.fixture
def running(cluster):
    cluster.start("bpf")
    return cluster
