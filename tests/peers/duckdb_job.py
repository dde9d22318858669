"""Usage: duckdb_job.py SCHEMA.TABLE KEY_COLUMNS QUERY, with DATABASE_URL set.

Upserts the result of QUERY into the table in one transaction, and prints the elapsed seconds.
"""

import os
import sys
import time
from importlib.resources import files
from urllib.parse import urlsplit

import duckdb

# Keeps a list of composite keys within the default memory limit of MySQL's range optimizer.
KEYS_PER_DELETE = 2_000


def attach_database(url):
    # Loaded from the installed package, so that DuckDB downloads nothing.
    connection, extension = duckdb.connect(config={"autoinstall_known_extensions": False}), f"{url.scheme}_scanner"
    directory = files(f"duckdb_extension_{extension}") / "extensions" / f"v{duckdb.__version__}"
    connection.load_extension(str(directory / f"{extension}.duckdb_extension"))
    database_key = "dbname" if url.scheme == "postgres" else "database"
    account = f"user={url.username} password={url.password} {database_key}={url.path[1:]}"
    connection.execute(f"ATTACH 'host={url.hostname} port={url.port} {account}' AS db (TYPE {url.scheme})")
    return connection


def format_literal(value):
    return "'" + value.replace("'", "''") + "'" if isinstance(value, str) else str(value)


def delete_keys(connection, engine, table, key_columns, keys):
    """Uses the server's own DELETE: DuckDB's scans the table on PostgreSQL, and takes no subquery on MySQL."""
    for start in range(0, len(keys), KEYS_PER_DELETE):
        rows = ", ".join(f"({', '.join(map(format_literal, key))})" for key in keys[start : start + KEYS_PER_DELETE])
        statement = f"DELETE FROM {table} WHERE ({key_columns}) IN ({'VALUES ' if engine == 'postgres' else ''}{rows})"
        connection.execute(f"CALL {engine}_execute('db', {format_literal(statement)})")


def upsert_result(table, key_columns, query):
    url = urlsplit(os.environ["DATABASE_URL"])
    connection = attach_database(url)
    connection.begin()
    if connection.sql(f"FROM {url.scheme}_query('db', 'SELECT 1 AS found FROM {table} LIMIT 1')").fetchall():
        connection.execute(f"CREATE TEMP TABLE changed AS FROM ({query}) EXCEPT FROM db.{table}")
        keys = connection.sql(f"SELECT {key_columns} FROM changed ORDER BY ALL").fetchall()
        delete_keys(connection, url.scheme, table, key_columns, keys)
        query = "FROM changed"
    connection.execute(f"INSERT INTO db.{table} FROM ({query}) ORDER BY {key_columns}")
    connection.commit()


if __name__ == "__main__":
    start_time = time.perf_counter()
    upsert_result(*sys.argv[1:])
    print(time.perf_counter() - start_time)
