"""`Diagram`: renders the network of a spec as text, as DOT or as an image."""

import os
import shutil
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

lazy import pygraphviz

from cogspec.data.atomic_write import get_output_format, write_atomically
from cogspec.reporting.diagrams import terminal_renderer
from cogspec.reporting.diagrams.dot_writer import format_dot
from cogspec.reporting.diagrams.ground_graph import make_frame_at_levels, make_no_network_error
from cogspec.reporting.diagrams.plate_notation import PlateGraph, build_plate_graph
from cogspec.reporting.input_files import list_input_paths
from cogspec.session import Session

FORMATS = ("dot", "svg", "png", "pdf")

_GRAPHVIZ_LOCK = threading.Lock()  # Graphviz has global state, and so has the redirection of standard error


class Diagram:
    """A network that prints as text, displays as SVG in a notebook, and can be saved."""

    def __init__(self, graph: PlateGraph, input_paths: Sequence[Path]) -> None:
        self.graph, self._input_paths = graph, input_paths

    @property
    def dot(self) -> str:
        return format_dot(self.graph)

    @property
    def svg(self) -> str:
        document = self._render_image("svg").decode()
        return document[document.index("<svg") :]

    def save(self, path: str | PathLike[str]) -> None:
        """Write the diagram to `path`, which ends in .dot, .svg, .png or .pdf."""
        extension = get_output_format(Path(path), FORMATS)
        content = self.dot.encode() if extension == "dot" else self._render_image(extension)
        write_atomically({Path(path): content}, self._input_paths)

    def __repr__(self) -> str:
        return terminal_renderer.render_terminal_diagram(self.graph, shutil.get_terminal_size().columns)

    def _repr_svg_(self) -> str:
        return self.svg

    def _render_image(self, extension: str) -> bytes:
        with _GRAPHVIZ_LOCK, _suppress_stderr():
            layout = pygraphviz.AGraph(string=self.dot)
            if extension == "png":
                layout.graph_attr["dpi"] = 200
            return bytes(layout.draw(format=extension, prog="dot"))


def make_diagram(session: Session, levels: Mapping[str, str | float]) -> Diagram:
    with session.locate_errors(None):
        graph = build_plate_graph(make_frame_at_levels(session.model, levels))
    if not graph.nodes:
        raise make_no_network_error()
    return Diagram(graph, list_input_paths(session))


@contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Discard file descriptor 2, where pygraphviz's font library warns about newer configuration files."""
    saved_descriptor = os.dup(2)
    try:
        with open(os.devnull, "wb") as null_device:
            os.dup2(null_device.fileno(), 2)
        yield
    finally:
        os.dup2(saved_descriptor, 2)
        os.close(saved_descriptor)
