"""`colibri cluster`: several machines as one."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from colibri_py.cli.options import ExpandedPath, model_argument, owner_options, yes_option
from colibri_py.cli.terminal import note, show
from colibri_py.options import Settings

if TYPE_CHECKING:
    from colibri_py.cluster.node import Node

_DEFAULT_PORT = 8786
_PORT = click.IntRange(0, 65535)

_credentials_option = click.option(
    "--credentials",
    type=ExpandedPath(dir_okay=False, path_type=Path),
    default=lambda: str(Path(click.get_app_dir("colibri"), "cluster.pem")),
    metavar="FILE",
    help="The cluster's key. By default cluster.pem, in the user's folder for settings.",
)
_host_option = click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="This machine's address, on which it listens.",
)
_worker_port_option = click.option(
    "--worker-port", type=_PORT, default=0, help="Where its worker listens. By default anywhere."
)


@click.group()
def cluster() -> None:
    """Share a model's experts among several machines.

    While `start` runs, the other commands on that machine use the cluster for its model.
    """


@cluster.command("credentials")
@_credentials_option
def make_credentials(credentials: Path) -> None:
    """Make a cluster's key, and print where it is.

    Copy the file to each machine. Whoever has it can run code on all of them.
    """
    from colibri_py.cluster.notice import require_extra

    require_extra()
    from colibri_py.cluster.credentials import make_credentials

    make_credentials(credentials)
    show(str(credentials))


@cluster.command()
@model_argument()
@_host_option
@click.option(
    "--port", type=_PORT, default=_DEFAULT_PORT, show_default=True, help="Where the others join."
)
@_worker_port_option
@_credentials_option
@owner_options
@yes_option
def start(
    source: str,
    host: str,
    port: int,
    worker_port: int,
    credentials: Path,
    settings: Settings,
    yes: bool,
) -> None:
    """Begin a cluster on the machine that will run the model."""
    node = _node(source, settings, credentials, yes)
    import uvloop

    from colibri_py.cluster.node import Place

    uvloop.run(node.start(port, Place(host, worker_port)))


def _host_and_port(ctx: click.Context, option: click.Parameter, text: str) -> tuple[str, int]:
    host, _, port = text.removeprefix("tls://").partition(":")
    return host, _PORT(port, option, ctx) if port else _DEFAULT_PORT


@cluster.command()
@click.argument("address", callback=_host_and_port)
@model_argument()
@_host_option
@_worker_port_option
@_credentials_option
@owner_options
@yes_option
def join(
    address: tuple[str, int],
    source: str,
    host: str,
    worker_port: int,
    credentials: Path,
    settings: Settings,
    yes: bool,
) -> None:
    """Serve experts to the cluster at ADDRESS, which `start` printed."""
    node = _node(source, settings, credentials, yes)
    import uvloop

    from colibri_py.cluster.node import Place

    uvloop.run(node.join(Place(*address), Place(host, worker_port)))


def _node(source: str, settings: Settings, credentials: Path, yes: bool) -> "Node":
    from colibri_py.cluster.notice import require_extra
    from colibri_py.engine.preflight import locate_for

    require_extra()
    from colibri_py.cluster.credentials import security_from
    from colibri_py.cluster.node import Node

    security_from(credentials)  # before a long download
    model = locate_for("weights", source, settings, yes=yes, or_share=True)
    return Node(model, settings, credentials, note)
