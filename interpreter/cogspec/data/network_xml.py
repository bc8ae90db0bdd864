"""Parsers for the XML network formats: XMLBIF 0.3 and GeNIe's XDSL."""

from typing import NamedTuple
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from cogspec.data.cell_parser import make_label
from cogspec.data.network_builder import NetworkBuilder, NetworkNode, ProbabilityTable
from cogspec.errors import DataError, SizeLimitError, Source, Span, SpecError

MAX_XML_ELEMENTS = 1_000_000


class _Document(NamedTuple):
    root: Element
    spans: dict[Element, Span]  # of each opening tag's name


def parse_xml_network(content: bytes, file_name: str) -> list[NetworkNode]:
    """Parse the XMLBIF or XDSL network in `content`, according to its root element."""
    document = _parse_document(content, file_name)
    root_span = document.spans[document.root]
    builder = NetworkBuilder(root_span.source)
    match document.root.tag:
        case "BIF":
            _add_xmlbif_network(document, builder)
        case "smile":
            _add_xdsl_network(document, builder)
        case tag:
            message = f"the root element is `{tag}`, not XMLBIF's `BIF` or XDSL's `smile`"
            raise DataError(root_span, message, "Save the network as BIF.")
    return builder.build_nodes()


def _add_xmlbif_network(document: _Document, builder: NetworkBuilder) -> None:
    for variable in document.root.iterfind("NETWORK/VARIABLE"):
        name, span = _normalize_name(variable.findtext("NAME")), document.spans[variable]
        if (node_type := variable.get("TYPE", "nature")) != "nature":
            raise _make_node_type_error(span, name, node_type)
        builder.add_variable(name, [_normalize_name(state.text) for state in variable.iterfind("OUTCOME")], span)
    for definition in document.root.iterfind("NETWORK/DEFINITION"):
        names = [definition.findtext("FOR"), *(parent.text for parent in definition.iterfind("GIVEN"))]
        table = builder.add_table(ProbabilityTable, list(map(_normalize_name, names)), document.spans[definition])
        table.set_row_major_entries(definition.findtext("TABLE", ""))


def _add_xdsl_network(document: _Document, builder: NetworkBuilder) -> None:
    if (dynamic := document.root.find("dynamic")) is not None:
        raise DataError(document.spans[dynamic], "dynamic networks are not supported", "Unroll it in GeNIe.")
    nodes = {node: _normalize_name(node.get("id")) for node in document.root.iterfind("nodes/*")}
    for node, name in nodes.items():
        if node.tag not in ("cpt", "deterministic"):
            raise _make_node_type_error(document.spans[node], name, node.tag)
        states = [_normalize_name(state.get("id")) for state in node.iterfind("state")]
        builder.add_variable(name, states, document.spans[node])
    is_from_agrum = any(
        element.get("app", "").startswith("aGrUM") for element in document.root.iterfind("extensions/genie")
    )
    for node, name in nodes.items():
        parents = list(map(_normalize_name, node.findtext("parents", "").split()))
        table = builder.add_table(ProbabilityTable, [name, *parents], document.spans[node])
        # aGrUM 3.3.1 writes the first parent varying fastest, where XDSL has the last. Both orders are valid
        # tables, and other versions may differ, so the intended one cannot be determined.
        if is_from_agrum and len(parents) > 1:
            raise DataError(
                table.span,
                f"the row order of `{name}` is ambiguous, because pyAgrum's XDSL order differs from GeNIe's",
                'Save the original network as BIF: `pyagrum.saveBN(bn, "network.bif")`.',
            )
        if node.tag == "cpt":
            table.set_row_major_entries(node.findtext("probabilities", ""))
        else:
            _set_deterministic_rows(table, node.findtext("resultingstates", "").split())


def _set_deterministic_rows(table: ProbabilityTable, resulting_states: list[str]) -> None:
    """Set the rows of `table` to one-hot distributions on `resulting_states`."""
    if len(resulting_states) != table.row_count:
        raise DataError(table.span, f"{table.row_count} resulting states are needed here, not {len(resulting_states)}")
    for state in map(_normalize_name, resulting_states):
        if (index := table.child.state_indices.get(state)) is None:
            raise DataError(table.span, f"`{state}` is not a state of `{table.child.name}`")
        table.rows.append("0 " * index + "1" + " 0" * (table.shape[-1] - index - 1))


def _make_node_type_error(span: Span, name: str, node_type: str) -> SpecError:
    hint = "Convert it to a discrete chance node with a full table, or remove it."
    return DataError(span, f"`{name}` has the unsupported node type `{node_type}`", hint)


def _normalize_name(text: str | None) -> str:
    return str(make_label((text or "").strip()))


def _parse_document(content: bytes, file_name: str) -> _Document:
    """Parse `content` in its declared encoding. Entity declarations are rejected, so nothing is expanded."""
    content = content.removeprefix(b"\xef\xbb\xbf")
    text = content.decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n")  # only for excerpts
    source, tree_builder, parser = Source(file_name, text), TreeBuilder(), expat.ParserCreate()
    spans: dict[Element, Span] = {}
    line_number, line_offset = 1, 0

    def get_current_span(length: int) -> Span:
        nonlocal line_number, line_offset
        while line_number < parser.CurrentLineNumber:
            line_number, line_offset = line_number + 1, text.find("\n", line_offset) + 1
        offset = min(line_offset + parser.CurrentColumnNumber, len(text))
        return Span(source, offset, min(offset + length, len(text)))

    def start_element(tag: str, attributes: dict[str, str]) -> None:
        span = get_current_span(len(tag) + 1)
        if len(spans) == MAX_XML_ELEMENTS:
            raise SizeLimitError(span, f"this file has more than {MAX_XML_ELEMENTS:,} XML elements, the limit")
        spans[tree_builder.start(tag, attributes)] = span

    def reject_entity(name: str, *_: object) -> None:
        message = f"the XML entity `{name}` is not supported"
        raise DataError(get_current_span(1), message, "Replace each reference to it with its text.")

    parser.StartElementHandler, parser.EndElementHandler = start_element, tree_builder.end
    parser.CharacterDataHandler, parser.buffer_text = tree_builder.data, True
    parser.EntityDeclHandler = parser.SkippedEntityHandler = reject_entity
    parser.specified_attributes = True  # a DTD's default values would be copied into every element
    try:
        parser.Parse(content, True)
    except expat.ExpatError as error:
        raise DataError(get_current_span(1), f"invalid XML: {expat.ErrorString(error.code)}") from None
    except LookupError, ValueError:
        message = "the declared XML encoding is not supported"
        raise DataError(get_current_span(1), message, "Save it again with the encoding UTF-8.") from None
    return _Document(tree_builder.close(), spans)
