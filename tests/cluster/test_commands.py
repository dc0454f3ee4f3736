"""Who may join a cluster, and the other commands beside one."""

import shutil
import socket
import ssl

import psutil
import pytest

from colibri_py.cluster.identity import difference
from colibri_py.models.families import build
from colibri_py.weights.sources.opening import open_source
from tests.cli.command import EXACT, as_json, assert_fails, colibri, succeed
from tests.cluster.machines import cluster_in


@pytest.fixture(scope="module")
def model(tiny_k3, tmp_path_factory):
    return shutil.copytree(tiny_k3, tmp_path_factory.mktemp("first") / "model")


@pytest.fixture(scope="module")
def cluster(model, tmp_path_factory):
    with cluster_in(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.start(model)
        yield cluster


def join(cluster, model, *flags, credentials=None):
    flags = *flags, "--credentials", credentials or cluster.credentials
    return colibri("cluster", "join", cluster.address, model, *flags)


def test_run_and_bench_use_the_cluster(cluster, model, tiny_k3):
    flags = "Hello", "-n", 8, "--temp", 0, *EXACT
    together, alone = succeed("run", model, *flags), succeed("run", tiny_k3, *flags)
    assert together.stdout == alone.stdout
    assert "experts on the cluster" in together.stderr
    assert "cluster" not in alone.stderr
    assert as_json("bench", model, "-p", 8, "-n", 4, "-r", 1, *EXACT)["exact"]


def test_it_listens_on_loopback_alone_and_only_for_those_with_the_key(cluster):
    sockets = psutil.Process(cluster.machines[0].process.pid).net_connections()
    places = [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN]
    assert [place.ip for place in places] == ["127.0.0.1"] * 2  # the scheduler and the worker
    context = ssl.create_default_context(cafile=cluster.credentials)
    context.check_hostname, context.verify_flags = False, ssl.VERIFY_DEFAULT
    for place in places:
        plain = socket.create_connection(place, 30)
        with (
            pytest.raises((ssl.SSLError, ConnectionError)),
            context.wrap_socket(plain, suppress_ragged_eofs=False) as keyless,
        ):
            keyless.recv(1)  # With the key, Dask's greeting would come.


def test_other_credentials_are_refused(cluster, model, tmp_path):
    succeed("cluster", "credentials", "--credentials", other := tmp_path / "other.pem")
    assert_fails(join(cluster, model, credentials=other), "has other credentials")


def test_credentials_must_be_there_private_and_whole(cluster, model, tmp_path):
    path = tmp_path / "key.pem"
    assert_fails(join(cluster, model, credentials=path), "colibri cluster credentials")
    path.write_bytes(cluster.credentials.read_bytes()[:100])
    path.chmod(0o644)
    assert_fails(join(cluster, model, credentials=path), "chmod 600")
    path.chmod(0o600)
    assert_fails(join(cluster, model, credentials=path), "does not hold the credentials")
    assert_fails(colibri("cluster", "credentials", "--credentials", path), "exists")


def test_other_weights_are_refused(cluster, model, tmp_path):
    source = open_source(shutil.copytree(model, other := tmp_path / "model"), [])
    entry = build(source).manifest.experts[-1]
    codes = source.find(entry.parts(0).down, entry).codes
    content = bytearray(codes.path.read_bytes())
    content[codes.offset] ^= 1
    codes.path.write_bytes(content)
    assert_fails(join(cluster, other), "other weights in expert 0")


def test_another_release_is_refused():
    ours = {"release": "1.0", "model": "k3", "samples": {}}
    assert difference(ours, ours) is None
    assert "runs colibri 1.1" in difference(ours, ours | {"release": "1.1"})


def test_a_port_in_use_is_named(cluster, model):
    flags = "--port", cluster.address.split(":")[1], "--credentials", cluster.credentials
    process = colibri("cluster", "start", model, *flags, apart=True)
    assert_fails(process, f"cannot listen on {cluster.address}")
