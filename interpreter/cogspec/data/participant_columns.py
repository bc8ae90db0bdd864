"""Recognizes the conventional names of a column that identifies participants."""

import re

_PARTICIPANT_NAME = re.compile(
    r"(participant|subject|subj|sub|person|worker|observer|pp|ppt)[\W_]*(id|no|nr|num|number|code)?|[ps]id",
    re.IGNORECASE,
)


def is_participant_column(name: str) -> bool:
    """Return whether `name` is conventional. A bare `id` is not, since it may identify rows or items."""
    return _PARTICIPANT_NAME.fullmatch(name.strip()) is not None
