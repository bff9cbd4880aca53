"""CSV, TSV and xlsx files."""

import contextlib
import csv
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from typing import Any

from pico_ray.errors import UserError
from pico_ray.formats.readers.columns import RECORD_COLUMNS, Columns, Header
from pico_ray.formats.readers.options import ReadOptions
from pico_ray.formats.readers.source import MAX_RECORD_BYTES, Row, Source
from pico_ray.formats.text import decode, lines
from pico_ray.records import Original

MAX_COLUMNS = 16_384
MAX_WORKBOOK_BYTES = 1_000_000_000
MAX_WORKBOOK_COMPRESSION = 500
_HEADER_ROWS = 30
_FORMULA_GUARD = re.compile(r"'+[=+\-@\t\r]")

Cells = tuple[int, list[Any]]
"""A row's number and cells."""


def _string(cell: Any) -> str:
    return cell if type(cell) is str else str(cell).removesuffix(" 00:00:00")


def _filled(rows: Iterable[Cells]) -> Iterator[Cells]:
    return (row for row in rows if any(_string(cell).strip() for cell in row[1]))


def _best_header(rows: list[list[Any]], columns: Columns) -> tuple[tuple[int, int], int]:
    """The score and index of the row that names most fields, then has most cells. Titles and notes may be above it."""
    best = (0, 0), 0
    for index, cells in enumerate(rows[:_HEADER_ROWS]):
        names = [_string(cell) for cell in cells[:MAX_COLUMNS]]
        if (found := columns.find(names)).keys() & columns.needed:
            best = max(best, ((len(found), sum(map(bool, names))), index), key=lambda entry: entry[0])
    return best


def _sample(head: str, separator: str) -> list[list[str]]:
    rows = csv.reader(io.StringIO(head, newline=""), delimiter=separator, skipinitialspace=True)
    return [cells for _, cells in itertools.islice(_filled(enumerate(rows)), _HEADER_ROWS)]


def _separator(head: str, columns: Columns) -> str:
    def score(separator: str) -> tuple[tuple[int, int], int]:
        rows = _sample(head, separator)
        return _best_header(rows, columns)[0], len(rows[0]) if rows else 0

    return max(",\t;|", key=score)


def looks_like_table(head: str, columns: Columns) -> bool:
    """A short header over rows of its width, whether or not its names are known."""
    rows = _sample(head, _separator(head, columns))
    score, index = _best_header(rows, columns)
    header, *below = rows[index : index + 3] or [[]]
    short = score[0] > 1 or all(len(name.split()) < 6 and not name.endswith(".") for name in header)
    return len(header) > 1 and short and bool(below) and (score[0] > 1 or all(len(r) == len(header) for r in below))


def _table_rows(name: str, rows: Iterator[Cells], columns: Columns, options: ReadOptions) -> Iterator[Row]:
    """`name` is the place of a row, but for its number."""
    if not (top := list(itertools.islice(rows, _HEADER_ROWS))):
        return
    score, index = _best_header([cells for _, cells in top], columns)
    if not score[0]:
        number, widest = max(top, key=lambda row: sum(map(bool, row[1])))
        seen, field = ", ".join(_string(cell)[:40] for cell in widest[:30] if cell), columns.needed[0]
        raise UserError(
            f"{name} {number}: no column is called {' or '.join(columns.needed)} (the columns: {seen}). "
            f'Name one, as in --column {field}="{seen.partition(",")[0]}".'
        )
    number, names = top[index][0], [_string(cell) for cell in top[index][1]]
    try:
        if score[0] == 1 and len(columns.find([_string(cells[0]) for _, cells in top]).keys() & columns.needed) > 1:
            raise ValueError("the fields run down the first column; export the table with a column per field")
        if len(names) > MAX_COLUMNS:
            raise ValueError(f"the header has more than the limit of {MAX_COLUMNS:,} columns")
        header = Header(names, columns, options)
        if "title" in header.found and not {"text", "abstract"} & (header.found.keys() | columns.chosen.keys()):
            _check_for_abstracts(names, [cells for _, cells in top[index + 1 :]], header.found["title"])
    except ValueError as error:
        raise UserError(f"{name} {number}: {error}.") from None
    width = len(names)
    for number, cells in itertools.chain(top[index + 1 :], rows):
        strings = [_string(cell) for cell in cells]
        # The header repeats in files that were joined, and a table copied from Markdown ends in a fence.
        if strings in (names, ["```"]):
            continue
        try:
            if any(cell.strip() for cell in strings[width:]):
                raise ValueError(
                    f"the row has {len(cells)} cells and the header {width}; is a name or a quote missing?"
                )
            padding = [""] * (width - len(cells))
            original = Original("table", list(zip(names, cells + padding, strict=False)))
            yield Row(f"{name} {number}", header.row(strings[:width] + padding), original)
        except ValueError as error:
            yield Row(f"{name} {number}", error, raw="\t".join(strings))


def _check_for_abstracts(names: list[str], rows: list[list[Any]], titles: list[int]) -> None:
    """Reading the titles alone would go unnoticed, if the abstracts are there under a name that is not known."""
    for position, name in enumerate(names):
        cells = [_string(row[position]) for row in rows if position < len(row) and position not in titles]
        prose = sum(len(cell) > 300 and bool(re.search(r" (was|were|is|are|will) ", cell)) for cell in cells)
        if 2 * prose > len(rows):
            raise ValueError(
                f'no column is called abstract, but "{name}" holds long texts; '
                f'add --column abstract="{name}", or --column abstract= to read the titles alone'
            )


def csv_rows(source: Source, options: ReadOptions, columns: Columns = RECORD_COLUMNS) -> Iterator[Row]:
    columns = columns.named(options)
    csv.field_size_limit(MAX_RECORD_BYTES)
    head = decode(source.head(), options.encoding, "replace")
    separator = _separator(head, columns)
    dialect: dict[str, Any] = {"delimiter": separator, "strict": True}
    # Spaces after separators are layout only if the header has them too.
    dialect["skipinitialspace"] = bool(re.match(rf'(?:"[^"]*"|[^"\n{separator}]*)[{separator}] ', head.lstrip()))
    try:
        if separator == "\t" and _has_bare_quotes(source, options, dialect):
            dialect["quoting"] = csv.QUOTE_NONE
        yield from _table_rows(f"{source.name}, line", _filled(_csv_cells(source, options, dialect)), columns, options)
    except csv.Error as error:
        line, cause = error.args
        cause = "it is cut short, or a quote is not closed" if "end of data" in cause else f"{cause}; check its quotes"
        raise UserError(f"{source.name}, line {line}: this row is not valid CSV ({cause}).") from None


def _has_bare_quotes(source: Source, options: ReadOptions, dialect: dict[str, Any]) -> bool:
    """Spreadsheets quote the cells of a TSV file, and databases do not."""
    try:
        for _ in _csv_cells(source, options, dialect):
            pass
    except csv.Error as error:
        return "expected after" in error.args[1]
    return False


def _csv_cells(source: Source, options: ReadOptions, dialect: dict[str, Any]) -> Iterator[Cells]:
    with source.open() as stream:
        reader = csv.reader(lines(stream, options.encoding, newline=""), **dialect)
        number = 1
        try:
            for cells in reader:
                if len(cells) > MAX_COLUMNS:
                    raise ValueError(f"a row has more than the limit of {MAX_COLUMNS:,} columns")
                if any(cells):
                    stream.next_record()
                yield number, [cell[1:] if cell[:1] == "'" and _FORMULA_GUARD.match(cell) else cell for cell in cells]
                number = reader.line_num + 1
        except csv.Error as error:
            raise csv.Error(number, str(error)) from None


def xlsx_rows(source: Source, options: ReadOptions, columns: Columns = RECORD_COLUMNS) -> Iterator[Row]:
    """Every visible sheet that has the text columns of the best one."""
    columns = columns.named(options)
    with source.open() as stream, _workbook(source, stream.file) as book:
        sheets = []
        for sheet in book.worksheets:
            if sheet.sheet_state == "visible":
                rows = _filled(_sheet_cells(sheet))
                top = list(itertools.islice(rows, _HEADER_ROWS))
                score, index = _best_header([cells for _, cells in top], columns)
                fields = columns.find(list(map(_string, top[index][1]))).keys() & columns.needed if top else set()
                sheets.append(((len(fields), score, bool(top)), fields, sheet.title, itertools.chain(top, rows)))
        _, wanted, best, _ = max(sheets, key=lambda entry: entry[0], default=((), set(), "", ()))
        for _, fields, title, cells in sheets:
            if title == best or (wanted and fields >= wanted):
                name = f'{source.name}, sheet "{title}", row' if len(sheets) > 1 else f"{source.name}, row"
                yield from _table_rows(name, cells, columns, options)


@contextlib.contextmanager
def _workbook(source: Source, file: Any) -> Iterator[Any]:
    import openpyxl

    warnings.filterwarnings("ignore", module="openpyxl")  # They are about styles and extensions.
    try:
        for part in (parts := zipfile.ZipFile(file).infolist()):
            if part.file_size > max(MAX_RECORD_BYTES, MAX_WORKBOOK_COMPRESSION * part.compress_size):
                raise UserError(
                    f"{source.name} unpacks to over the limit of {MAX_WORKBOOK_COMPRESSION} times its size."
                )
        if sum(part.file_size for part in parts) > MAX_WORKBOOK_BYTES:
            raise UserError(f"{source.name} unpacks to over the limit of {MAX_WORKBOOK_BYTES // 10**9} GB; use CSV.")
        yield openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
    except UserError:
        raise
    except Exception as error:  # openpyxl has no error of its own for a damaged file.
        raise UserError(f"{source.name} is damaged, cut short or no xlsx workbook ({error}).") from None


def _sheet_cells(sheet: Any) -> Iterator[Cells]:
    sheet.reset_dimensions()  # Some programs state them wrongly.
    for number, cells in enumerate(sheet.iter_rows(max_row=1 << 20), 1):
        if cells:
            yield number, [_value(cell) for cell in cells]


def _value(cell: Any) -> Any:
    value = cell.value
    if type(value) is str:
        # The format spells control characters as "_x000D_".
        return re.sub(r"_x(00[01][0-9A-F])_", lambda code: chr(int(code[1], 16)), value) if "_x" in value else value
    if type(value) is float and value.is_integer() and abs(value) < 1e16:
        value = int(value)
    if type(value) is int and re.fullmatch("00+", cell.number_format):
        return str(value).zfill(len(cell.number_format))
    return "" if value is None else value
