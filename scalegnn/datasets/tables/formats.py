"""Files that are no tables, and what to tell someone who passes one as a table."""

import re

from scalegnn.errors import DataError

# The last line of a query's output in psql and sqlcmd.
ROW_COUNT = re.compile(rb"^\(\d+ rows?( affected)?\)\s*\Z", re.MULTILINE)

_START_BYTES = 4096
_SAVE = "Save it as CSV or Parquet."
_NETWORK = "Read it with NetworkX, and pass the graph to scalegnn.datasets.from_tables; or export it as CSV."
_FRAME = "Read it with pandas or Polars, and pass the data frame to scalegnn.datasets.from_tables; or save it as CSV."

# Each format's name, a pattern for the start of its files, and the way out.
_BINARY = [
    ("a NumPy array", rb"\x93NUMPY", "Load it, and pass it to scalegnn.datasets.from_tables with a row for each edge."),
    ("an Arrow or Feather file", rb"ARROW1\0|FEA1.{0,12}\0", _FRAME),
    ("an SQLite database", rb"SQLite format 3\0", "Export its table as CSV."),
    ("a DuckDB database", rb".{8}DUCK.\0", "Export its table as CSV or Parquet."),
    ("an ORC or Avro file", rb"ORC[\x00-\x08\x11]|Obj\x01", _SAVE),
]
_TEXT = [
    ("JSON lines", rb'\s*\{\s*"[^\n]*\}[ \t\r]*\n\s*\{', _FRAME),
    ("JSON or JSON lines", rb'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*(\n|\[\s*("|[^\]\n]*\],\s*\[))', _FRAME),
    ("a list of pairs, as Python prints it", rb"\s*\w*\(?[\[{]\([^)\n]*\), \(", "Write one edge a line, as CSV."),
    ("GraphML", rb"\s*(<[?!].*)?<graphml\b", _NETWORK),
    ("GEXF", rb"\s*(<[?!].*)?<gexf\b", _NETWORK),
    ("XML or HTML", rb"\s*<(\?xml|!(?i:doctype)|html|table|p>)", _SAVE),
    ("GML", rb"((Creator|Version|#)[^\n]*\n)*\s*graph\s*\[", _NETWORK),
    ("a Pajek file", rb"(%[^\n]*\n)*\s*\*(?i:network|vertices)\s", _NETWORK),
    ("a Graphviz file", rb"\s*(strict\s+)?(di)?graph\b[^\n{,\t]*\s*\{\s", _NETWORK),
    ("a GDF file", rb"\s*nodedef>[^\n]*\n(?!edgedef>)", "Export its edges and its nodes as two CSV files."),
    ("a UCINET DL file", rb"\s*(?i:dl\s+n\s*=)", "Export its edges as CSV."),
    ("an SQL dump", rb"(((--|SET |SELECT |PRAGMA |BEGIN|/\*)[^\n]*)?\n)*(INSERT INTO|CREATE TABLE) ", _SAVE),
    ("a LaTeX table", rb"\s*\\begin\{", _SAVE),
    ("a query's output with one value a line", rb"-\[ RECORD 1 \]", _SAVE),
    (
        "a table with borders, as printed for the screen or in Markdown",
        rb"([^\n\"]*\n){0,3}[ \t]*(\+[-=]{2}[-=+]*\+|\|[ :]*-[-:| ]*\||(\xe2[\x94\x95][\x80-\xbf]){4,})[ \t\r]*\n",
        _SAVE,
    ),
]


def _refuse(formats: list[tuple[str, bytes, str]], start: bytes, where: str) -> None:
    for name, pattern, advice in formats:
        if re.match(pattern, start[:_START_BYTES], re.DOTALL):
            raise DataError(f"{where} is {name}, which is not read as a table. {advice}")


def refuse_binary_formats(start: bytes, where: str) -> None:
    """`start` is the first bytes of the file as it is stored."""
    _refuse(_BINARY, start, where)


def refuse_text_formats(start: bytes, where: str) -> None:
    """`start` is the first lines of the file, unpacked and in UTF-8."""
    _refuse(_TEXT, start, where)
