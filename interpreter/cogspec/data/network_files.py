"""Selection of the parser for a Bayesian network file."""

from codecs import BOM_UTF8
from pathlib import Path

from cogspec.data.file_io import decode_text, get_format_suffix, read_decompressed_bytes
from cogspec.data.network_builder import NetworkNode
from cogspec.errors import DataError, Source, Span
lazy from cogspec.data.network_bif import parse_bif, parse_dsc
lazy from cogspec.data.network_hugin import parse_hugin
lazy from cogspec.data.network_xml import parse_xml_network

_HUGIN_SUFFIXES = (".net", ".hugin")
_XML_SUFFIXES = (".xdsl", ".xml", ".xmlbif", ".bifxml")

_R_HINT = 'In R, load the fitted network `bn` and run `bnlearn::write.bif("network.bif", bn)`.'
_PYAGRUM_HINT = 'Convert it to BIF in Python: `pyagrum.saveBN(pyagrum.loadBN(path), "network.bif")`.'

# The name of each format that is recognized but not parsed, and how to convert it.
_UNSUPPORTED_FORMATS = {
    suffix: (format_name, hint)
    for suffixes, format_name, hint in [
        (".rda .rdata .rds", "an R data file", _R_HINT),
        (".uai", "a UAI model", _PYAGRUM_HINT),
        (".dsl", "in GeNIe's legacy DSL format", _PYAGRUM_HINT),
        (".o3prm .jgum .bgum", "in one of aGrUM's formats", _PYAGRUM_HINT),
        (".pkl .pickle", "a Python pickle", "Save the network as BIF with the library that created it."),
        (".dne .neta", "a Netica network", "Convert it to BIF, or to XDSL with GeNIe."),
        (".hkb .oobn", "a Hugin knowledge base or class", "Convert it to BIF, or save it from Hugin as .net."),
        (".xbn .pgmx .cmpx", "another tool's network format", "Export it from that tool as BIF."),
    ]
    for suffix in suffixes.split()
}
_NETWORK_SUFFIXES = {".bif", ".dsc", *_HUGIN_SUFFIXES, *_XML_SUFFIXES, *_UNSUPPORTED_FORMATS}


def is_network_path(path: Path) -> bool:
    """Return whether the extension of `path` is that of a network format, supported or not."""
    return get_format_suffix(path) in _NETWORK_SUFFIXES


def read_network(path: Path, span: Span) -> list[NetworkNode]:
    """Return the nodes of the network file `path` in declaration order. `span` is where the spec names it."""
    suffix = get_format_suffix(path)
    if suffix in _UNSUPPORTED_FORMATS:
        format_name, hint = _UNSUPPORTED_FORMATS[suffix]
        message = f"`{path}` is {format_name}, but networks must be BIF, XMLBIF, XDSL, DSC or Hugin .net"
        raise DataError(span, message, hint)
    content = read_decompressed_bytes(path, span)
    is_xml = content.removeprefix(BOM_UTF8).lstrip().startswith(b"<")  # XMLBIF is also saved as .bif
    if is_xml or suffix in _XML_SUFFIXES:
        return parse_xml_network(content, str(path))
    source = Source(str(path), decode_text(content, path, span))
    if suffix in _HUGIN_SUFFIXES:
        return parse_hugin(source)
    return parse_dsc(source) if suffix == ".dsc" else parse_bif(source)
