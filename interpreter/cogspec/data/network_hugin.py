"""A parser for Hugin's NET language, as Hugin, bnlearn, GeNIe, pgmpy and pyAgrum write it."""

import re

from cogspec.data.network_blocks import Block, mask_comments_and_strings, parse_name, parse_names, split_blocks
from cogspec.data.network_builder import NetworkBuilder, NetworkNode, ProbabilityTable
from cogspec.errors import DataError, Source, Span

_COMMENT_OR_STRING = r'%[^\n]*|"(?P<string>(?:[^"\\]++|\\(?s:.))*+)"|(?P<unclosed>")'
_NODE_PREFIX = re.compile(r"\bdiscrete(?=\s++node\s)")
_UNSUPPORTED_BLOCK = re.compile(
    r"(?:\A|\})\s*+(?:discrete\s++)?(continuous|decision|utility|function|temporal|class|instance)\s"
)
_PARENTHESES_TO_SPACES = str.maketrans("()", "  ")


def parse_hugin(source: Source) -> list[NetworkNode]:
    """Parse the Hugin network in `source`, which must have only discrete chance nodes."""
    text = mask_comments_and_strings(source, _COMMENT_OR_STRING)
    if match := _UNSUPPORTED_BLOCK.search(text):
        raise DataError(
            Span(source, *match.span(1)),
            f"Hugin's `{match[1]}` declarations are not supported",
            "Save a flat network that has only discrete chance nodes.",
        )
    text = _NODE_PREFIX.sub(" " * len("discrete"), text)
    blocks = list(split_blocks(source, text, "Hugin's NET language", ("net", "node", "potential")))
    builder = NetworkBuilder(source)
    for block in blocks:
        if block.keyword == "node":
            states = [state.replace('\\"', '"') for state in parse_names(_get_list_attribute(block, "states"))]
            builder.add_variable(parse_name(block.header), states, block.span)
    for block in blocks:
        if block.keyword == "potential":
            child, parents = block.split_table_header()
            table = builder.add_table(ProbabilityTable, [parse_name(child), *parse_names(parents or "")], block.span)
            table.set_row_major_entries(_get_list_attribute(block, "data"))
    return builder.build_nodes()


def _get_list_attribute(block: Block, name: str) -> str:
    """Return the value of the attribute `name` of `block`, without its parentheses."""
    attributes = (statement.partition("=") for statement in block.body.split(";"))
    values = [value for key, _, value in attributes if key.strip() == name]
    if len(values) != 1:
        message = f"this `{block.keyword}` needs one `{name}` attribute, but has {len(values)}"
        raise DataError(block.span, message, f"Write `{name} = ( ... );`, and end each attribute with `;`.")
    return values[0].translate(_PARENTHESES_TO_SPACES)
