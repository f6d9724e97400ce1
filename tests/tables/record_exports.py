"""Has R, psql, DuckDB and Spark export the small graph, and records their files, so that the tests need none of them.

    python -m tests.tables.record_exports [R psql DuckDB Spark]

They need Rscript; a psql that reaches a server through PGHOST and the like; DuckDB's Python package; PySpark and Java.
"""

import io
import json
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from tests.tables.small_graph import IDS, edges_of, nodes_of

RECORDED = Path(__file__).with_name("recorded_exports.json")

# `e` is the edges, `n` the nodes, `m` the adjacency matrix and `f` the file. A form called "nodes ..." is of the nodes.
R = {
    "write.csv": "write.csv(e, f)",
    "write.csv without row names": "write.csv(e, f, row.names=FALSE)",
    "write.csv of reordered rows": "write.csv(e[order(e$weight),], f)",
    "write.csv, read and written again": "write.csv(e, f); write.csv(read.csv(f), f)",
    "write.csv2": "write.csv2(e, f)",
    "write.table": "write.table(e, f)",
    "write.table of a matrix": "write.table(unname(as.matrix(e[1:2])), f)",
    "write.table with commas": "write.table(e, f, sep=',')",
    "write.table with tabs and no quotes": "write.table(e, f, sep='\\t', quote=FALSE)",
    "write.table with other names and no quotes": "write.table(setNames(e[1:2], c('user', 'friend')), f, quote=FALSE)",
    "write.table of reordered rows": "write.table(e[order(e$weight),], f)",
    "write.table without column names": "write.table(e, f, col.names=FALSE)",
    "write.table without any names": "write.table(e, f, row.names=FALSE, col.names=FALSE)",
    "write.table with col.names=NA": "write.table(e, f, sep='\\t', col.names=NA)",
    "print": "capture.output(print(e), file=f)",
    "write.csv of an adjacency matrix": "write.csv(m, f)",
    "write.table of an adjacency matrix": "write.table(m, f)",
    "write.csv of the transpose": "write.csv(t(unname(as.matrix(e[1:2]))), f)",
    "nodes write.csv": "write.csv(n, f)",
    "nodes write.csv with the ids last": "write.csv(n[2:1], f)",
    "nodes write.csv of reordered rows": "write.csv(n[order(n$group),], f)",
    "nodes write.csv with ids as row names": "write.csv(data.frame(group=n$group, row.names=paste(n$user)), f)",
    "nodes write.table": "write.table(n, f)",
    "nodes write.table with tabs and no quotes": "write.table(n, f, sep='\\t', quote=FALSE)",
}
NUMBERED = 'select row_number() over () as id, "from" as follower, "to" as followed from e'
PSQL = {
    "aligned": ["-c", "table e"],
    "aligned without a header": ["-t", "-c", "table e"],
    "unaligned": ["-A", "-c", "table e"],
    "unaligned with blanks": ["-A", "-F", " ", "-c", 'select "from", "to" from e'],
    "with borders": ["-P", "border=2", "-c", "table e"],
    "expanded": ["-x", "-c", "table e"],
    "html": ["-H", "-c", "table e"],
    "csv": ["--csv", "-c", "table e"],
    "copy": ["-c", "copy e to stdout"],
    "copy with a null": ["-c", 'copy (select "from", "to", nullif(weight, 0.5) from e) to stdout'],
    "copy with a key": ["-c", f"copy ({NUMBERED}) to stdout"],
    "copy csv with a key": ["-c", f"copy ({NUMBERED}) to stdout csv header"],
    "rows as values": ["-At", "-c", "select e from e"],
    "row_to_json": ["-At", "-c", "select row_to_json(e) from e"],
    "nodes aligned": ["-c", "table n"],
    "nodes csv with row numbers": ["--csv", "-c", "select row_number() over (), * from n"],
}
DUCKDB = {
    "csv": "copy e to '{}'",
    "csv without a header": "copy e to '{}' (header false)",
    "csv with pipes and quotes": "copy e to '{}' (delimiter '|', force_quote *)",
    "csv with rowid": "copy (select rowid, * from e) to '{}'",
    "csv with a key": f"copy ({NUMBERED}) to '{{}}'",
    "json lines": "copy e to '{}' (format json)",
    "json array": "copy e to '{}' (format json, array true)",
    "nodes csv with rowid": "copy (select rowid, * from n) to '{}'",
}
# `e` is the edges, `n` the nodes, `f` the folder to write and `sql` PySpark's functions. Each writes one part.
SPARK = {
    "csv": lambda e, n, f, sql: e.write.csv(f),
    "csv with a header": lambda e, n, f, sql: e.write.csv(f, header=True, quoteAll=True),
    "csv with default names": lambda e, n, f, sql: e.toDF("_c0", "_c1", "_c2").write.csv(f, header=True),
    "csv with monotonically_increasing_id": lambda e, n, f, sql: e.select(
        sql.monotonically_increasing_id().alias("id"), "src", "dst"
    ).write.csv(f, header=True),
    "csv as Hive writes text": lambda e, n, f, sql: e.withColumn(
        "weight", sql.nullif("weight", sql.lit(0.5))
    ).write.csv(f, sep="\x01", nullValue="\\N"),
    "json": lambda e, n, f, sql: e.write.json(f),
    "saveAsTextFile of pairs": lambda e, n, f, sql: e.rdd.map(lambda row: row[:2]).saveAsTextFile(f),
    "saveAsTextFile of rows": lambda e, n, f, sql: e.rdd.saveAsTextFile(f),
    "nodes csv with monotonically_increasing_id": lambda e, n, f, sql: n.select(
        sql.monotonically_increasing_id().alias("index"), "*"
    ).write.csv(f, header=True),
}


def output_of(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def from_r(kind, file):
    def frame(names, rows):
        columns = zip(names, zip(*rows, strict=True), strict=True)
        return "data.frame(" + ", ".join(f"{name}=c{values!r}" for name, values in columns) + ")"

    edges, nodes = frame(["from", "to", "weight"], edges_of(kind)), frame(["user", "group"], nodes_of(kind))
    for name, code in R.items():
        output_of("Rscript", "-e", f"e <- {edges}; n <- {nodes}; m <- table(e$from, e$to); f <- '{file}'; {code}")
        yield name, file.read_text()


def tables_in_sql(kind):
    edges, nodes = (", ".join(map(repr, rows)) for rows in (edges_of(kind), nodes_of(kind)))
    return (
        f'create temp table e as select * from (values {edges}) t("from", "to", weight);'
        f'create temp table n as select * from (values {nodes}) t("user", "group")'
    )


def from_psql(kind, file):
    for name, arguments in PSQL.items():
        yield name, output_of("psql", "-Xq", "-c", tables_in_sql(kind), *arguments)


def from_duckdb(kind, file):
    import duckdb

    with duckdb.connect() as database:
        database.execute(tables_in_sql(kind))
        for name, statement in DUCKDB.items():
            database.execute(statement.format(file))
            yield name, file.read_text()
        yield "printed", str(database.sql("from e"))


def from_spark(kind, file):
    from pyspark.sql import SparkSession, functions

    spark = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false").getOrCreate()
    edges = spark.createDataFrame(edges_of(kind), ["src", "dst", "weight"])
    nodes = spark.createDataFrame(nodes_of(kind), ["user", "group"])
    for name, write in SPARK.items():
        write(edges, nodes, str(folder := file.with_name(f"{name} {kind}".replace(" ", "_"))), functions)
        yield name, next(folder.glob("part-*")).read_text()
    with redirect_stdout(io.StringIO()) as shown:
        edges.show()
    yield "show", shown.getvalue()


def main():
    writers = {"R": from_r, "psql": from_psql, "DuckDB": from_duckdb, "Spark": from_spark}
    recorded = json.loads(RECORDED.read_text(encoding="utf-8"))
    with tempfile.TemporaryDirectory() as folder:
        for writer in sys.argv[1:] or writers:
            for kind in IDS:
                for name, content in writers[writer](kind, Path(folder, "table.csv")):
                    recorded.setdefault(f"{writer}: {name}", {})[kind] = content
    RECORDED.write_text(json.dumps(recorded, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
