"""The analyze commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from mesoloop.cli.options import AsJson, Curves

if TYPE_CHECKING:
    from mesoloop.core.artifacts import Results

analyze_app = typer.Typer(
    help="Analyze a trajectory from any simulation program.", no_args_is_help=True, rich_markup_mode=None
)

Trajectory = Annotated[
    Path, Argument(metavar="TRAJECTORY", help="A LAMMPS dump or data file, which may be compressed, or GSD.")
]
Topology = Annotated[Path | None, Option(help="A data or GSD file with the bonds and masses.")]
Style = Annotated[
    str | None,
    Option(help="The atom style of a data file that does not name it, such as full or 'hybrid bond charge'."),
]
Skip = Annotated[int, Option(min=0, help="Minimum number of initial frames to discard.")]


def _make_types_option(description: str) -> Any:
    return Option(metavar="TYPES", help=f"The bead types {description}, such as 2 or 2,3.")


@analyze_app.command("micelles")
def analyze_micelles(
    file: Trajectory,
    core: Annotated[list[str], _make_types_option("that make contacts")],
    distance: Annotated[float, Option(help="Maximum distance between core beads in contact.")] = 1.0,
    contacts: Annotated[int, Option(help="Minimum number of contacts that joins two chains.")] = 1,
    length_unit: Annotated[
        float | None, Option(metavar="NM", help="The file's unit of length in nm; 0.9655 for the pluronic model.")
    ] = None,
    topology: Topology = None,
    style: Style = None,
    skip: Skip = 0,
    as_json: AsJson = False,
    curves: Curves = None,
) -> None:
    """Measure the aggregation number, CMC, radius, shape and size distribution."""
    units = {"cmc": "wt%", "unimer_concentration": "wt%", "rg": "nm" if length_unit else "(file units)"}
    settings = {"core": core, "distance": distance, "contacts": contacts, "length_unit": length_unit}
    results = _run_analysis("micelles", file, topology, style, skip, settings)
    _show_results(results, units, as_json, curves)
    if not as_json:
        from mesoloop.cli import terminal

        terminal.print_size_distribution(results.details.plots[0])


@analyze_app.command("interface")
def analyze_interface(
    file: Trajectory,
    slab: Annotated[list[str], _make_types_option("of the liquid that forms the slab")],
    polymer: Annotated[list[str], _make_types_option("whose layer is measured")],
    lateral: Annotated[list[str] | None, _make_types_option("whose S(q) is computed; by default the polymer's")] = None,
    axis: Annotated[str, Option(help="The axis normal to the slab.")] = "z",
    adsorption_distance: Annotated[
        float, Option("--reach", help="Maximum distance of adsorbed polymer from a face.")
    ] = 4.0,
    topology: Topology = None,
    style: Style = None,
    skip: Skip = 0,
    as_json: AsJson = False,
    curves: Curves = None,
) -> None:
    """Measure the width and lateral structure of a polymer layer at the faces of a slab."""
    settings = {"slab": slab, "polymer": polymer, "lateral": lateral, "axis": axis, "reach": adsorption_distance}
    _show_results(_run_analysis("interface", file, topology, style, skip, settings), {}, as_json, curves)


@analyze_app.command("association")
def analyze_association(
    file: Trajectory,
    sticker: Annotated[list[str], _make_types_option("at the two ends of each chain")],
    colloid: Annotated[list[str], _make_types_option("of the colloids")],
    capture: Annotated[float, Option(help="Maximum distance of a bound sticker from a colloid's center.")],
    dt: Annotated[float | None, Option(help="The time step. Without it, lifetimes are in steps.")] = None,
    topology: Topology = None,
    style: Style = None,
    skip: Skip = 0,
    as_json: AsJson = False,
    curves: Curves = None,
) -> None:
    """Measure the bridge fraction, and the lifetimes of bridges and loops."""
    units = {} if dt else dict.fromkeys(("bridge_lifetime", "loop_lifetime"), "steps")
    settings = {"sticker": sticker, "colloid": colloid, "capture": capture, "dt": dt}
    _show_results(_run_analysis("association", file, topology, style, skip, settings), units, as_json, curves)


def _run_analysis(
    name: str, file: Path, topology: Path | None, style: str | None, skip: int, settings: dict[str, Any]
) -> Results:
    """Run the analysis `name`. A setting that is None takes its default."""
    from mesoloop.models.base.analyses import ANALYSES

    settings = settings | {"file": str(file), "topology": topology and str(topology), "style": style, "skip": skip}
    return (
        ANALYSES[name].read({key: value for key, value in settings.items() if value is not None}).analyze_trajectory()
    )


def _show_results(results: Results, units: dict[str, str], as_json: bool, curves_path: Path | None) -> None:
    from mesoloop.cli import terminal

    terminal.print_estimates(results, units, as_json)
    if curves_path:
        terminal.write_curves(curves_path, results.details.plots)
