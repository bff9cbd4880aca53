"""CSV, TSV and xlsx: the input's own columns, then the tags."""

import csv
import datetime
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pico_ray.console import say
from pico_ray.errors import UserError
from pico_ray.formats.writers.entries import TAG_COLUMNS, Entry, cell_text, encodable, flat_fields, free_name, tag_cells
from pico_ray.formats.writers.spool import Spool
from pico_ray.runtime.files import open_text

Column = tuple[str, int]
"""A name, and how many columns before it have the same."""
Row = dict[Column, Any]

_SHEET_COLUMNS = 16_384
_CELL_UNITS = 32_767  # Of UTF-16.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?")


def table_row(entry: Entry) -> Row:
    record = entry.record
    original = record.original
    items = original.items if original and original.format == "table" else list(flat_fields(record).items())
    if entry.tags is not None:
        names = {name for name, _ in items}
        items = [(free_name(name, TAG_COLUMNS, names), cell) for name, cell in items]
        items += tag_cells(entry.tags).items()
    row: Row = {}
    seen: Counter[str] = Counter()
    for name, cell in items:
        row[name, seen[name]] = cell
        seen[name] += 1
    return row


def columns_of(rows: Iterable[Row]) -> list[Column]:
    """In order of appearance, with the tags last."""
    found = dict.fromkeys(column for row in rows for column in row)
    return sorted(found, key=lambda column: TAG_COLUMNS.index(column[0]) if column[0] in TAG_COLUMNS else -1)


def csv_cells(values: Iterable[Any]) -> Iterator[str]:
    """An apostrophe keeps a spreadsheet from running text as a formula. Our readers take it off again."""
    for text in map(cell_text, values):
        yield f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def write_csv(path: Path, entries: Iterable[Entry], delimiter: str = ",") -> None:
    rows = Spool(map(table_row, entries), path.with_name("rows"))
    columns = columns_of(rows)
    # Without a byte-order mark, Excel does not take the file for UTF-8.
    with open_text(path, "utf-8-sig") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(csv_cells(name for name, _ in columns))
        writer.writerows(csv_cells(map(row.get, columns)) for row in rows)


def write_tsv(path: Path, entries: Iterable[Entry]) -> None:
    write_csv(path, entries, "\t")


def write_xlsx(path: Path, entries: Iterable[Entry]) -> None:
    import xlsxwriter

    continued: Counter[str] = Counter()
    rows = Spool((_sheet_row(table_row(entry), continued) for entry in entries), path.with_name("rows"))
    columns = columns_of(rows)
    if len(columns) > _SHEET_COLUMNS or any(len(name) > _CELL_UNITS // 2 for name, _ in columns):
        raise UserError("The records have more fields, or longer field names, than a sheet holds; write .csv instead.")
    book = xlsxwriter.Workbook(path, {"constant_memory": True, "tmpdir": path.parent, "use_zip64": True})
    sheet, bold = book.add_worksheet("records"), book.add_format({"bold": True})
    styles = {
        datetime.datetime: book.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"}),
        datetime.date: book.add_format({"num_format": "yyyy-mm-dd"}),
    }
    sheet.freeze_panes(1, 0)
    sheet.autofilter(0, 0, rows.count, len(columns) - 1)
    for number, (name, _) in enumerate(columns):
        wide = name in TAG_COLUMNS or name.lower() in ("title", "abstract", "text")
        sheet.set_column(number, number, 40 if wide else 18)
        sheet.write_string(0, number, encodable(name), bold)
    for line, row in enumerate(rows, 1):
        for number, cell in enumerate(map(row.get, columns)):
            # `write` would turn text into formulas and links.
            if isinstance(cell, str):
                sheet.write_string(line, number, cell)
            elif cell is not None:
                sheet.write(line, number, cell, styles.get(type(cell)))
    try:
        book.close()
    except xlsxwriter.exceptions.FileCreateError as error:
        raise error.args[0] from None
    for name, count in continued.items():
        say(f'"{name}" is too long for one cell in {count:,} record(s), and goes on in "{name} (part 2)".')


def _sheet_row(row: Row, continued: Counter[str]) -> Row:
    """What a sheet cannot hold exactly becomes text, and long text goes on in further columns."""
    cells: Row = {}
    for (name, repeat), value in row.items():
        if _is_native(value):
            cells[name, repeat] = value
        elif text := encodable(cell_text(value)):
            size = len(text) if len(text.encode("utf-16-le")) <= 2 * _CELL_UNITS else _CELL_UNITS // 2
            for part, start in enumerate(range(0, len(text), size), 1):
                cells[name if part == 1 else f"{name} (part {part})", repeat] = text[start : start + size]
            if len(text) > size:
                continued[name] += 1
        else:
            cells[name, repeat] = None
    return cells


def _is_native(value: Any) -> bool:
    if type(value) in (bool, int, float):
        return abs(value) < 1e15  # Not NaN, and not an id whose last digits a sheet would round away.
    is_date = type(value) in (datetime.datetime, datetime.date)
    return is_date and value.year > 1900 and getattr(value, "tzinfo", None) is None
