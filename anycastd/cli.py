"""The `anycastd` command. Each subcommand imports what it needs, so that `status` stays quick."""

import json
import logging
from pathlib import Path
from typing import Any

import click

from anycastd import config, datapath, display, keyfile
from anycastd.errors import Refusal
from anycastd.ops import control, rundir

_config_option = click.option(
    "--config",
    "config_file",
    required=True,
    metavar="FILE",
    type=click.Path(path_type=Path, readable=False),
    help="The cluster file.",
)
_run_dir_option = click.option(
    "--run-dir",
    default=rundir.DEFAULT,
    show_default=True,
    envvar="ANYCASTD_RUN_DIR",
    show_envvar=True,
    metavar="DIR",
    type=click.Path(path_type=Path, resolve_path=True, readable=False),
    help="Where the daemon keeps its lock and control socket.",
)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except Refusal as refusal:
            raise click.ClickException(str(refusal)) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            logging.getLogger(__name__).debug("The call that failed:", exc_info=True)
            place = f" for {error.filename}" if error.filename else ""
            raise click.ClickException(
                f"The system refused a request{place}: {error.strerror or error}."
            ) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="anycast-tcp")
def main() -> None:
    """Keep TCP connections alive when anycast routing moves their packets to another node."""


@main.command()
@click.argument("file", type=click.Path(path_type=Path, readable=False))
def keygen(file: Path) -> None:
    """Write a new cluster secret to FILE, which must not exist."""
    keyfile.generate(file)
    click.echo(f"Wrote {file}. Copy it to every node, and keep it from everyone else.")


@main.command()
@_config_option
def check(config_file: Path) -> None:
    """List every mistake in a cluster file, or print its range plan."""
    cluster = config.load(config_file)
    for warning in cluster.warnings:
        click.echo(f"Warning: {warning}", err=True)
    click.echo(display.range_plan(cluster))


@main.command("install-module")
@click.option(
    "--kernel",
    "release",
    metavar="RELEASE",
    help="Build for this kernel, named as by `uname -r`, and not for the running one.",
)
def install_module(release: str | None) -> None:
    """Build and install the tcprst kernel module, with DKMS. `run` loads it."""
    from anycastd import dkms

    click.echo(
        f"Installed tcprst for Linux {dkms.install(release)}; DKMS builds it for later ones."
    )
    if Path("/sys/module/tcprst").exists():
        click.echo(
            "The tcprst that is loaded stays until a reboot, "
            "or until `anycastd teardown` and `rmmod tcprst`."
        )


@main.command()
@_config_option
@click.option("--node", "name", required=True, metavar="NAME", help="Which node this host is.")
@click.option(
    "--datapath",
    "datapath_name",
    type=click.Choice(["auto", *datapath.NAMES]),
    default="auto",
    show_default=True,
    help="The hooks, eBPF or the tcprst module, and how strays reach the daemon.",
)
@_run_dir_option
@click.option(
    "--verbose",
    is_flag=True,
    help="Also log what libbpf and the verifier say, and why streams end.",
)
def run(config_file: Path, name: str, datapath_name: str, run_dir: Path, verbose: bool) -> None:
    """Put the hooks on, or take them over, and stay in the foreground.

    The hooks stay on when the daemon stops; `teardown` removes them.
    """
    from anycastd import node

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    for package in ("anycastd", "peer_sync"):
        logging.getLogger(package).setLevel(logging.DEBUG if verbose else logging.INFO)
    node.run(config.load(config_file), name, datapath_name, run_dir)


@main.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every counter.")
@_run_dir_option
def status(as_json: bool, run_dir: Path) -> None:
    """Show the running daemon's state. Exits with 1 if none answers."""
    report = control.ask(run_dir, "status")
    click.echo(json.dumps(report, indent=2) if as_json else display.status(report))


@main.command()
@_run_dir_option
def teardown(run_dir: Path) -> None:
    """Stop the daemon and undo all that it did to the host."""
    from anycastd.teardown import teardown

    click.echo("Torn down." if teardown(run_dir) else "There was nothing to tear down.")
