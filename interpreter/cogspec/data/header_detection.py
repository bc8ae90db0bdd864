"""Finds the header among a file's records, and separates the data rows from all other rows."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from cogspec.data.cell_parser import MISSING_MARKERS, is_number, parse_value
from cogspec.data.column_parser import MISSING_WORDS, Dialect
from cogspec.data.options import ReadOptions
from cogspec.data.records import Indices, Record, Records, get_extent, strip_field
from cogspec.data.segment import Segment, SkippedRows
from cogspec.errors import DataError, SpecError

_TITLE_SEARCH_ROWS = 50
_SAMPLE_ROWS = 12
_END_MARKER = "END OF FILE"  # Gorilla
_PSYCHOPY_FOOTER = "extraInfo"
_EPRIME_TYPES = {"STRING", "INTEGER", "FLOAT", "REAL", "DOUBLE", "LONG"}
_PSYCHOPY_SUFFIXES = (".thisN", ".thisRepN", ".thisTrialN", ".keys")
_QUALTRICS_NUMERIC_COLUMNS = {"StartDate", "EndDate", "RecordedDate", "Duration (in seconds)"}
_QUALTRICS_ID_COLUMNS = {"ResponseId", "ResponseID", "V1"}
_QUALTRICS_QUESTION_COLUMN = r"Q(?:ID)?\d[\d_.]*"
_TOTAL_LABELS = {"total", "totals", "sum", "grand total"}
_MEAN_LABELS = {"mean", "average"}
_STATISTIC_LABELS = _TOTAL_LABELS | _MEAN_LABELS | {"sd", "std", "se", "sem", "n", "count", "median", "min", "max"}


def find_segments(records: Records, dialect: Dialect, options: ReadOptions) -> list[Segment]:
    """Split `records` into one segment for each change of header. An empty file has no segments."""
    filled = np.flatnonzero(records.extents)
    filled, footer = np.split(filled, [max(len(filled) - (options.footer or 0), 1)])
    segments = _split_at_headers(records, filled, dialect, options) if len(filled) else []
    if len(footer):
        segments[-1] = segments[-1]._replace(skipped=[*segments[-1].skipped, SkippedRows("footer", footer.tolist())])
    return segments


def _split_at_headers(records: Records, filled: Indices, dialect: Dialect, options: ReadOptions) -> list[Segment]:
    """Return the segments of the non-blank records at the indices `filled`."""
    if options.header == 0:
        names = [str(number + 1) for number in range(records.extents[filled].max())]
        return [_SegmentBuilder(records, dialect, options, int(filled[0]), names).build(filled, [])]
    if options.header:
        title_count = int(np.searchsorted(filled, options.header - 1))
        if title_count == len(filled) or filled[title_count] != options.header - 1:
            span = records.get_span(int(filled[min(title_count, len(filled) - 1)]), 0)
            raise DataError(span, f"`header = {options.header}`, but line {options.header} is empty or absent")
    else:
        title_count = 0 if dialect.is_inline else _count_title_rows(records, filled)
    header_index, body = int(filled[title_count]), filled[title_count + 1 :]
    names = _get_names(records, header_index)
    if records.field_counts[header_index] == 1 and len(body):  # in one column, `""` is a missing value
        is_row = (records.extents > 0) | (records.field_counts == 1)
        body = header_index + 1 + np.flatnonzero(is_row[header_index + 1 : body[-1] + 1])

    builders = [_SegmentBuilder(records, dialect, options, header_index, names)]
    builders[0].skipped["above the header"] += filled[:title_count].tolist()
    repeats: list[list[int]] = [[]]
    for index in () if dialect.is_inline else _find_later_headers(records, names, body):
        if (later_names := _get_names(records, index)) == builders[-1].names:
            repeats[-1].append(index)
        else:
            builders.append(_SegmentBuilder(records, dialect, options, index, later_names))
            repeats.append([])
    bounds = [*(builder.header_index for builder in builders), len(records.extents)]
    return [
        builder.build(body[np.searchsorted(body, start, "right") : np.searchsorted(body, end)], indices)
        for builder, indices, (start, end) in zip(builders, repeats, pairwise(bounds), strict=True)
    ]


class _SegmentBuilder:
    """Removes and validates the rows under one header."""

    def __init__(
        self, records: Records, dialect: Dialect, options: ReadOptions, header_index: int, names: list[str]
    ) -> None:
        self.records, self.dialect, self.options = records, dialect, options
        self.header_index, self.names = header_index, names
        self.skipped: dict[str, list[int]] = defaultdict(list)

    def build(self, body: Indices, repeated_headers: list[int]) -> Segment:
        """Return the segment of the records in `body`, which includes the `repeated_headers`."""
        is_file = not self.dialect.is_inline
        if is_file:
            body = self._remove_non_data_rows(body, repeated_headers)
        ragged_error = self._find_ragged_row(body)
        has_row_names = ragged_error is not None and self._has_row_names(body)
        if ragged_error and self._is_triangle(body):
            rows = [[*self.records.get_record(index), *[""] * len(self.names)] for index in range(body[-1] + 1)]
            padded = Records([row[: len(self.names)] for row in rows], self.records.get_span)
            return Segment(padded, self.header_index, body, self.names, self.dialect, table_error=ragged_error)
        if ragged_error and not has_row_names:
            raise ragged_error
        if is_file and not has_row_names and self.options.header is None:
            self._check_header(_get_sample(self.records, body))
        if is_file and self.options.footer is None:
            self._check_summary_rows(body)
        return Segment(
            self.records,
            self.header_index,
            body,
            [""] * has_row_names + self.names,
            self.dialect._replace(missing_words=get_missing_words(self.names)),
            [SkippedRows(reason, indices) for reason, indices in self.skipped.items() if indices],
            has_row_names=has_row_names,
            table_error=ragged_error if has_row_names and not self._is_quoted_like_r(body) else None,
        )

    def _remove_non_data_rows(self, body: Indices, repeated_headers: list[int]) -> Indices:
        self.skipped["repeated header"] += repeated_headers
        for start in [0, *np.searchsorted(body, repeated_headers, "right").tolist()]:
            count, is_certain = _count_qualtrics_rows(self.names, _get_sample(self.records, body[start:]))
            if is_certain:
                self.skipped["Qualtrics question text"] += body[start : start + count].tolist()
            elif count and self.options.header is None:
                line = self.records.get_span(self.header_index, 0).line
                raise DataError(
                    self.records.get_span(int(body[start]), 0),
                    "this row may be data or Qualtrics' question text",
                    f"Add `with header = {line}` if it is data. Otherwise delete it.",
                )
        if len(self.names) > 1 and len(one_cell_rows := body[self.records.extents[body] == 1]):
            trailer = set(self.records.find_first_fields({_END_MARKER}, one_cell_rows))
            for start in self.records.find_first_fields({_PSYCHOPY_FOOTER}, one_cell_rows):
                end = next((index for index in repeated_headers if index > start), body[-1] + 1)
                trailer.update(body[(start <= body) & (body < end)].tolist())
            if self.options.footer is None:
                trailer.update(self._find_trailer(body[~np.isin(body, list(trailer))] if trailer else body))
            self.skipped["trailer"] += sorted(trailer)
        removed = [index for indices in self.skipped.values() for index in indices]
        return body[~np.isin(body, removed)] if removed else body

    def _find_trailer(self, body: Indices) -> list[int]:
        """Return the last rows if each is one cell of text that can't belong to the first column."""
        end = len(body)
        while end and self.records.extents[body[end - 1]] == 1:
            if is_number(self.records.get_record(body[end - 1])[0]):
                break
            end -= 1
        if end in (0, len(body)):
            return []
        is_set_apart = end > 1 and body[end] - body[end - 1] > 1 == body[end - 1] - body[end - 2]
        is_comment = all(self.records.get_record(index)[0].startswith("# ") for index in body[end:])
        is_foreign = _is_numeric_column(_get_sample(self.records, body[:end]), 0) and not any(
            self.records.get_record(index)[0].strip() in MISSING_MARKERS for index in body[end:]
        )
        if not (is_set_apart or is_comment or is_foreign):
            return []
        for index in () if is_comment else body[end:].tolist():
            record = self.records.get_record(index)
            if len(record) >= len(self.names) and len(record[0].split()) < 3:  # neither short nor a sentence
                raise self._make_footer_error(body, end, "may be a note, or data with missing cells")
        return list(map(int, body[end:]))

    def _make_footer_error(self, body: Indices, position: int, cause: str) -> SpecError:
        """Return the error for the row at `position` in `body`, which may be the first of a footer."""
        count = np.count_nonzero(self.records.extents[body[position] :])
        hint = f"Add `with footer = {count}` to skip the rows from here on, or `with footer = 0` if they are data."
        return DataError(self.records.get_span(int(body[position]), 0), f"this row {cause}", hint)

    def _is_triangle(self, body: Indices) -> bool:
        """Return whether each row has one more cell than the last, in a square matrix without trailing separators."""
        counts = self.records.field_counts[body]
        is_square = len(body) > 1 and len(self.names) - 2 <= len(body) and counts[-1] <= len(self.names)
        return bool(is_square and (np.diff(counts) == 1).all())

    def _find_ragged_row(self, body: Indices) -> SpecError | None:
        width = len(self.names)
        is_ragged = (self.records.field_counts[body] < width) | (self.records.extents[body] > width)
        if not is_ragged.any():
            return None
        index = int(body[is_ragged.argmax()])
        record = self.records.get_record(index)
        if len(record) < width:
            count, field_index = len(record), len(record) - 1
            hint = "Give every row a cell for each column, with NA for a missing value. Delete any other row."
        else:
            count = get_extent(record)
            field_index = next(field for field in range(width, count) if record[field].strip())
            hint = "Give every column a name, and put quotes around a cell that holds the separator."
            if index == body[0] and _could_be_header(record) and not self.dialect.is_inline:
                line = self.records.get_span(index, 0).line
                hint = f"If this row is the header, add `with header = {line}`. Otherwise name every column."
        message = f"this row has {count} cell{'s' * (count != 1)}, but the header has {width}"
        return DataError(self.records.get_span(index, field_index), message, hint)

    def _has_row_names(self, body: Indices) -> bool:
        width = len(self.names)
        is_full_header = self.records.field_counts[self.header_index] == width
        return bool(is_full_header and (self.records.field_counts[body] == width + 1).all())

    def _is_quoted_like_r(self, body: Indices) -> bool:
        """Return whether the column names and row names are quoted, and the row names are unique."""
        spans = self.records.get_span(self.header_index, 0), self.records.get_span(int(body[0]), 0)
        is_quoted = all(span.text.startswith('"') for span in spans)
        return is_quoted and len(self.records.get_fields(0, body)[0]) == len(body)

    def _check_header(self, sample: Sequence[Record]) -> None:
        """Reject a header that looks like data, or a first row that looks like a header."""
        are_numbers = list(map(is_number, self.names))
        if any(are_numbers) and all(
            is_numeric or (name and any(row[index].strip() == name for row in sample))
            for index, (name, is_numeric) in enumerate(zip(self.names, are_numbers, strict=True))
        ):
            span = self.records.get_span(self.header_index, 0)
            raise DataError(
                span,
                "this row looks like data, not a header of column labels",
                f"Add `with header = false` to number the columns from 1, or `with header = {span.line}` "
                "if these are their labels.",
            )
        if _starts_with_second_header(sample, self.options.missing_values or frozenset()):
            line = self.records.get_span(self.header_index, 0).line
            raise DataError(
                self.records.get_span(self.header_index + 1, 0),
                "this row looks like a second header: it has text above columns of numbers",
                f"Add `with header = {line + 1}` if it holds the column names, or `with header = {line}` "
                "if it is data. Otherwise delete it.",
            )

    def _check_summary_rows(self, body: Indices) -> None:
        """Reject a row of totals or means among the last rows, which would be scored as an observation."""
        start = max(len(body) - _SAMPLE_ROWS, 0)
        texts, codes = self.records.get_fields(0, body[start:])
        labels = [texts[code].strip(" :").lower() for code in codes.tolist()]
        statistics = {start + offset: label for offset, label in enumerate(labels) if label in _STATISTIC_LABELS}
        for position, label in statistics.items():
            is_mean = label in _MEAN_LABELS
            for field_index in range(1, len(self.names)) if is_mean or label in _TOTAL_LABELS else ():
                texts, codes = self.records.get_fields(field_index, body)
                cells = [parse_value(text.strip(), decimal_comma=True) for text in texts]
                values = np.array([cell if isinstance(cell, int | float) else np.nan for cell in cells], float)[codes]
                summary, values[list(statistics)] = values[position], np.nan
                preceding = values[:position][~np.isnan(values[:position])]
                if len(preceding) < 2 or (preceding == summary).all():
                    continue
                if math.isclose(summary, preceding.mean() if is_mean else preceding.sum(), rel_tol=1e-2):
                    while position - 1 in statistics:
                        position -= 1
                    cause = f"starts a summary: `{label}` {'averages' if is_mean else 'adds up'} the rows above it"
                    raise self._make_footer_error(body, position, cause)


def get_missing_words(names: Sequence[str]) -> frozenset[str]:
    """Return the words for a missing value of the program that writes the columns `names`."""
    if "trial_type" in names and "trial_index" in names:  # jsPsych
        return frozenset({"null", "undefined"})
    if "psychopyVersion" in names or any(name.endswith(_PSYCHOPY_SUFFIXES) for name in names):
        return frozenset({"None"})
    return frozenset()


def _get_names(records: Records, index: int) -> list[str]:
    return [strip_field(text) for text in records.get_record(index)[: records.extents[index]]]


def _get_sample(records: Records, body: Indices) -> list[Record]:
    return [records.get_record(index) for index in body[:_SAMPLE_ROWS].tolist()]


def _is_numeric_column(sample: Sequence[Record], field_index: int) -> bool:
    texts = {row[field_index].strip() for row in sample if field_index < len(row)} - MISSING_MARKERS
    return bool(texts) and all(map(is_number, texts))


def _could_be_header(record: Record) -> bool:
    return not record[0] or not any(map(is_number, record))  # a matrix's columns may be numbered


def _count_title_rows(records: Records, filled: Indices) -> int:
    """Count the non-blank records above the header. In doubt return 0, so that no data row is lost."""
    first = records.get_record(filled[0])
    if len(filled) > 3 and len(first) > 1 and set(first[: get_extent(first)]) <= _EPRIME_TYPES:
        return 3  # E-DataAid writes each column's type, role and level above its name
    opening = filled[:_TITLE_SEARCH_ROWS]
    extents: list[int] = records.extents[opening].tolist()
    for position, index in enumerate(opening.tolist()):
        if not records.get_record(index)[0].startswith("# "):
            break
        extents[position] = 0
    usual_extent = max(sorted(extents)[len(extents) // 2], min(2, max(extents)))
    count = next(position for position, extent in enumerate(extents) if extent >= usual_extent)
    if count in (0, len(filled) - 1) or not _could_be_header(records.get_record(filled[count])):
        return 0
    title_extent = max(extents[:count])
    is_set_apart = filled[count] > filled[count - 1] + 1 and (count > 1 or title_extent < extents[count] - 1)
    return count if title_extent <= 1 or 2 * title_extent < extents[count] or is_set_apart else 0


def _find_later_headers(records: Records, names: list[str], body: Indices) -> list[int]:
    """Find the headers that appending to a file leaves in `body`, whose columns may differ from `names`."""

    def fold_case(fields: list[str]) -> list[str]:
        return [text.lower() if len(text) > 1 else text for text in fields]  # `A,B` under `a,b` names items

    name_set = set(names := fold_case(names))
    candidates = records.find_first_fields(name_set - {""} | {names[0]}, body)
    if not candidates or any(map(is_number, names)):
        return []
    rows = _get_sample(records, body[body < candidates[0]]) or _get_sample(records, body[1:])
    has_numbers = any(_is_numeric_column(rows, index) for index in range(len(names)))
    # A header has no numbers, so a column of numbers rules out most candidates without reading them whole.
    for field_index in range(1, len(names)) if len(candidates) > _SAMPLE_ROWS else ():
        indices = np.array(candidates, np.intp)
        is_present = records.field_counts[indices] > field_index
        texts, codes = records.get_fields(field_index, indices[is_present])
        is_present[is_present] = np.array([is_number(text) for text in texts], np.bool_)[codes]
        if len(candidates := indices[~is_present].tolist()) <= _SAMPLE_ROWS:
            break

    def is_header(fields: list[str]) -> bool:
        if fields == names:
            return len(names) > 1 or has_numbers
        shared_count = len(name_set.intersection(fields) - {""})
        is_reordered = sorted(fields) == sorted(names) and (len(names) > 2 or has_numbers)
        is_revised = shared_count > max(1 if has_numbers else 3, len(fields) // 2)
        return is_reordered or (is_revised and not any(map(is_number, fields)) and "" not in fields[1:])

    return [index for index in candidates if is_header(fold_case(_get_names(records, index)))]


def _count_qualtrics_rows(names: Sequence[str], sample: Sequence[Record]) -> tuple[int, bool]:
    """Count the rows of question text, in any language, and of import IDs under a Qualtrics header.

    Also return whether the count is certain, which takes more evidence than one unusual cell.
    """
    for count, record in enumerate(sample[:2], 1):
        if record[0].startswith(('{"ImportId"', "{'ImportId'")):
            return count, True
    if not sample or any(map(is_number, sample[0])):
        return 0, False
    wording_count, is_corroborated = 0, False
    for index, (name, text) in enumerate(zip(names, sample[0], strict=False)):
        column_values = [row[index] for row in sample[1:] if index < len(row) and row[index]]
        if text.strip() in MISSING_MARKERS or text in column_values:
            continue
        if name in _QUALTRICS_NUMERIC_COLUMNS:
            is_wording = not re.search(r"\d", text) and all(re.search(r"\d", cell) for cell in column_values)
        elif name in _QUALTRICS_ID_COLUMNS:
            is_wording = not text.startswith("R_") and bool(column_values) and column_values[0].startswith("R_")
        else:
            is_sentence = text.count(" ") > 1 or text.endswith(("?", "\N{FULLWIDTH QUESTION MARK}"))
            is_coded = _is_numeric_column(sample[1:], index) or 2 * len(set(column_values)) <= len(column_values) > 0
            is_wording = is_sentence and is_coded and re.fullmatch(_QUALTRICS_QUESTION_COLUMN, name) is not None
            is_wording = is_wording and (text.endswith(("?", ":")) or _is_numeric_column(sample[1:], index))
        wording_count += is_wording
        is_corroborated |= (
            text.endswith(("?", ":", "\N{FULLWIDTH QUESTION MARK}"))
            or text.replace(" ", "").lower() == name.lower()
            or (text not in MISSING_WORDS and _is_numeric_column(sample[1:], index))
        )
    return min(wording_count, 1), wording_count + is_corroborated > 1


def _starts_with_second_header(sample: Sequence[Record], missing_values: frozenset[str]) -> bool:
    """Return whether the first row of `sample` has names or units, and no numbers, above numeric columns."""
    if len(sample) < 3 or any(map(is_number, sample[0])):
        return False
    texts = [text.strip() for text in sample[0]]
    labels = {text for index, text in enumerate(texts) if _is_numeric_column(sample[1:], index)}
    labels -= MISSING_MARKERS | MISSING_WORDS | missing_values
    return len(labels) > 1 or (len(labels) == 1 and not texts[0] and set(texts) == {"", *labels})
