"""`rayward demo`: watch a Ray cluster scale up and down."""

import time
from contextlib import closing
from pathlib import Path

import click
lazy from rich.console import Console, RenderableType
lazy from rich.live import Live
lazy from rich.spinner import Spinner
lazy from rich.table import Table
lazy from rich.text import Text

from rayward.cli.commands.local import translate_errors
lazy from rayward.local import binaries
lazy from rayward.local.cluster import LocalCluster
lazy from rayward.local.demo import Demo, DemoEvent

SOURCE_STYLES = frozendict(demo="bold", rayward="cyan", warning="yellow", pod="green", program="magenta")
WORKER_SYMBOLS = frozendict(starting="[yellow]○[/]", ready="[green]●[/]", terminating="[dim]◌[/]")


@click.command("demo")
@click.argument("example", default="examples/autoscaling", type=click.Path(path_type=Path))
@translate_errors()
def command(example: Path) -> None:
    """Watch a Ray cluster scale up from zero workers and back down.

    EXAMPLE is a directory with a cluster.yaml and a program.py; by default, the one in Rayward's checkout.
    Everything runs on this machine, and is removed afterwards.
    """
    for name in "cluster.yaml", "program.py":
        if not (example / name).is_file():
            raise click.UsageError(
                f"There is no {example / name}. Run this in Rayward's checkout, or pass a directory."
            )
    cluster = LocalCluster()
    binaries.fetch_binaries(cluster.options)  # Downloads draw their own progress, so they precede the live display.
    demo, console, spinner = Demo(cluster, example), Console(highlight=False), Spinner("dots")
    started_at = time.monotonic()

    def render_footer() -> RenderableType:
        spinner.update(text=_format_status(demo))
        return spinner

    with Live(console=console, get_renderable=render_footer, transient=True), closing(demo.run()) as events:
        for event in events:
            console.print(_render_row(time.monotonic() - started_at, event))
    console.print("\nEverything is cleaned up. To start a persistent cluster:")
    console.print(f"  rayward local up -f {example / 'cluster.yaml'}", style="bold", markup=False)


def _format_status(demo: Demo) -> str:
    symbols = " ".join(WORKER_SYMBOLS[phase] for phase in list(demo.workers.values()))
    return f"Waiting for {demo.waiting_for}   [dim]workers:[/] {symbols or 'none'}"


def _render_row(seconds: float, event: DemoEvent) -> RenderableType:
    style = SOURCE_STYLES[event.source]
    row = Table.grid(padding=(0, 2))
    row.add_column(width=5, justify="right", style="dim")
    row.add_column(width=7, style=style)
    row.add_column(style=style if event.source in {"demo", "warning"} else "", overflow="fold")
    if event.source == "demo":
        row.add_row()
    row.add_row(f"{seconds:.0f} s", event.source, Text(event.text))
    return row
