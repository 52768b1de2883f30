"""Fixtures that run one test over every transport. The harness package explains their use."""

import pytest

pytest.register_assert_rewrite("harness")

from harness import DEFAULT, ROUTES, Group  # noqa: E402
from harness.routes import visible_gpus  # noqa: E402

collect_ignore = ["with_tunix"]  # `make test-tunix` names it, in an environment that has Tunix.

SHARED_GROUPS = 8  # Each that is kept saves seconds of starting, and holds up to 1 GiB.


def pytest_addoption(parser):
    parser.addoption(
        "--transport",
        choices=list(ROUTES),
        help="run multi-process tests over this route only; cuda needs a real GPU",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "routes(*names): the routes that a test runs over")


def _routes_of(node):
    marker = node.get_closest_marker("routes")
    return marker.args if marker else DEFAULT


def pytest_generate_tests(metafunc):
    if "route" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("transport")
        names = [chosen] if chosen else _routes_of(metafunc.definition)
        metafunc.parametrize("route", names, indirect=True)


def pytest_collection_modifyitems(config, items):
    if chosen := config.getoption("transport"):
        unsuited = [
            item
            for item in items
            if "route" in getattr(item, "fixturenames", ())
            and not ROUTES[chosen].suits(_routes_of(item))
        ]
        config.hook.pytest_deselected(items=unsuited)
        items[:] = [item for item in items if item not in unsuited]


@pytest.fixture
def route(request):
    """The Route that this run of the test takes."""
    route = ROUTES[request.param]
    if route.gpu and not visible_gpus():
        pytest.skip("there is no GPU")
    return route


@pytest.fixture(scope="session")
def shared_group():
    """Returns a function like `spawn`'s, whose groups last from one test to the next."""
    groups = {}  # The one that has been idle for longest comes first.

    def get(route, processes=2, devices=2, *, jobs=None):
        # Routes that differ only in configure() share their processes, and what those compiled.
        key = (
            route.link,
            route.gpu,
            route.cpu_peer,
            str(route.environment()),
            processes,
            devices,
            str(jobs),
        )
        group = groups.pop(key, None)
        if len(groups) == SHARED_GROUPS:
            groups.pop(next(iter(groups))).close()
        if group is None or group.closed:
            group = Group(route, processes, devices, jobs=jobs)
        groups[key], group.route = group, route
        return group

    yield get
    for group in groups.values():
        group.close()


@pytest.fixture
def spawn():
    """Returns a function with Group's arguments, whose groups end with the test."""
    groups = []

    def start(route, *args, **options):
        groups.append(Group(ROUTES[route] if isinstance(route, str) else route, *args, **options))
        return groups[-1]

    yield start
    for group in groups:
        group.close()


@pytest.fixture
def pair(route, shared_group):
    """Two processes of two devices. Over a link, each is a job."""
    return shared_group(route, 2)


@pytest.fixture
def nccl_pair(shared_group):
    """Two processes on the simulated driver, whatever the route. Its faults end with the test."""
    import sim

    group = shared_group(ROUTES["nccl"], 2)
    yield group
    if not group.closed:
        group.call(lambda me: sim.reset())


@pytest.fixture
def trio(route, shared_group):
    """Three processes of two devices. Over a link, ranks 0 and 1 are one job and 2 the other."""
    return shared_group(route, 3)
