"""The records of sources without a key, and the files that have been read."""

import sqlalchemy as sa
from alembic import op

revision, down_revision = "0004", "0003"


def _create(name: str, key: dict[str, type], *columns: sa.Column) -> None:
    key_columns: list[sa.Column] = [
        sa.Column(column, kind, primary_key=True, autoincrement=False)
        for column, kind in {"tree_id": sa.Integer, **key}.items()
    ]
    op.create_table(name, *key_columns, *columns)


def _required(**kinds: type) -> list[sa.Column]:
    return [sa.Column(name, kind, nullable=False) for name, kind in kinds.items()]


def upgrade() -> None:
    _create(
        "birchdb_ledgers",
        {},
        *_required(
            version=sa.BigInteger,
            next_tag=sa.Integer,
            runs=sa.JSON,
            signatures=sa.JSON,
            wholes=sa.JSON,
        ),
    )
    _create(
        "birchdb_sources",
        {"number": sa.Integer},
        *_required(tag=sa.Integer),
        sa.Column("name", sa.Text),
        *_required(signature=sa.Text, chance=sa.Double, n_rows=sa.BigInteger, n_kept=sa.BigInteger),
        *_required(n_forgotten=sa.BigInteger, tally=sa.BigInteger),
        sa.Column("open_end", sa.JSON),
    )
    _create(
        "birchdb_places",
        {"path": sa.Text},
        sa.Column("number", sa.Integer),
        *_required(n_rows=sa.BigInteger),
        sa.Column("n_bytes", sa.BigInteger),
        sa.Column("digest", sa.Text),
        sa.Column("status", sa.Text),
        sa.Column("address", sa.JSON),
    )
    _create(
        "birchdb_records",
        {"tag": sa.Integer, "last_row": sa.BigInteger},
        *_required(width=sa.Integer, prints=sa.LargeBinary, numbers=sa.LargeBinary),
    )
    _create("birchdb_record_index", {"block": sa.BigInteger}, *_required(words=sa.LargeBinary))
    for table, column in (("sources", "tag"), ("sources", "name"), ("places", "number")):
        op.create_index(f"birchdb_{table}_by_{column}", f"birchdb_{table}", ["tree_id", column])
    if op.get_context().dialect.name == "postgresql":
        # Hashes do not compress, and a block of the index is quickest to read in its own row.
        op.execute("ALTER TABLE birchdb_records ALTER prints SET STORAGE EXTERNAL")
        op.execute(
            "ALTER TABLE birchdb_record_index ALTER words SET STORAGE EXTERNAL, "
            "SET (toast_tuple_target = 8160)"
        )
