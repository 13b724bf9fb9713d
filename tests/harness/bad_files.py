"""Small files that cost a careless reader a great deal."""

import gzip
import io
import zipfile

import openpyxl

_NAMESPACE = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'


def shared_string_workbook(rows, columns, disguise="", length=30_000):
    """Below a header, every cell points to one long string. `disguise` is XML that stands before each pointer."""
    letters = [openpyxl.utils.get_column_letter(column + 1) for column in range(columns)]
    header = "".join(f'<c r="{at}1" t="inlineStr"><is><t>{at}</t></is></c>' for at in letters)
    lines = [f'<row r="1">{header}</row>']
    for row in range(2, rows + 2):
        cells = "".join(f'<c r="{at}{row}" t="s">{disguise}<v>0</v></c>' for at in letters)
        lines.append(f'<row r="{row}">{cells}</row>')
    parts = {
        "xl/sharedStrings.xml": f"<sst {_NAMESPACE}><si><t>{'x' * length}</t></si></sst>",
        "xl/worksheets/sheet1.xml": f"<worksheet {_NAMESPACE}><sheetData>{''.join(lines)}</sheetData></worksheet>",
    }
    openpyxl.Workbook().save(empty := io.BytesIO())
    with zipfile.ZipFile(empty) as source, zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as target:
        for name, content in ({name: source.read(name) for name in source.namelist()} | parts).items():
            target.writestr(name, content)
    return file.getvalue()


def false_parquet(megabytes):
    """A gzip of Parquet's first four bytes, and then zeros."""
    return gzip.compress(b"PAR1") + gzip.compress(bytes(1_000_000)) * megabytes
