"""Exports the network of a spec as BIF, as DOT or as an image."""

from collections.abc import Mapping
from pathlib import Path

from cogspec.data.atomic_write import get_output_format, write_atomically
from cogspec.reporting.diagrams.bif_writer import format_bif
from cogspec.reporting.diagrams.diagram import FORMATS, make_diagram
from cogspec.reporting.diagrams.ground_graph import make_frame_at_levels
from cogspec.reporting.input_files import list_input_paths
from cogspec.session import Session


def export_network(session: Session, path: Path, levels: Mapping[str, str | float]) -> None:
    if get_output_format(path, ("bif", *FORMATS)) != "bif":
        make_diagram(session, levels).save(path)
        return
    with session.locate_errors(None):
        text = format_bif(session.model, make_frame_at_levels(session.model, levels))
    write_atomically({path: text.encode()}, list_input_paths(session))
