import pandas as pd
import pytest

from birchdb.errors import SourceError
from birchdb.limits import MAX_COLUMN_NAME_LENGTH, MAX_FEATURES
from birchdb.sources.columns import choose_columns, match_columns
from birchdb.sources.identifiers import is_identifier_name
from birchdb.sources.interface import Column
from birchdb.sources.open import open_source

COLUMNS = [
    Column("code", "integer", role="primary key"),
    Column("shop", "integer", role="foreign key"),
    Column("order_id", "integer"),
    Column("Mach number", "number"),
    Column("age", "integer"),
    Column("town", "text"),
    Column("weight", "number"),
    Column("embedding", "vector", 3),
    Column("blank", "empty"),
]


def used(**options):
    return [column.name for column in choose_columns(COLUMNS, **options).used]


def test_the_default_choice_gives_a_reason_for_each_column_left_out():
    choice = choose_columns(COLUMNS, exclude=["AGE"], reserved={"weight": "the weight"})
    assert [column.name for column in choice.used] == ["Mach number", "embedding"]
    assert choice.skipped == {
        "code": "primary key",
        "shop": "foreign key",
        "order_id": "named like an identifier",
        "age": "excluded",
        "town": "text",
        "weight": "the weight",
        "blank": "no values",
    }


def test_named_columns_are_used_in_their_order_whatever_the_defaults_say():
    names = ["weight", "order_id", "code"]
    assert used(include=names, reserved={"weight": "the weight"}) == names


def test_categorical_choice_takes_text_too():
    assert used(categorical=True, reserved={"weight": "the weight"}) == ["age", "town"]


def test_identifier_names():
    identifiers = "customer_id,customerId,CustomerID,ID,userid,Sample Number,Unnamed: 0,index"
    identifiers += ",__index_level_0__,order_no,id_cliente,RowNumber,customer_key,zip_code"
    measures = "number_of_visits,paid,grid,VALID,humid,heat_index,key,idle,piano,x0,lipid,größe"
    assert [name for name in identifiers.split(",") if not is_identifier_name(name)] == []
    assert [name for name in measures.split(",") if is_identifier_name(name)] == []


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        (COLUMNS, {"include": ["wieght"]}, "did you mean 'weight'"),
        (COLUMNS, {"exclude": ["zzz"]}, "no column 'zzz'; it has 'code'"),
        (COLUMNS, {"include": ["age", "Age"]}, "twice"),
        (COLUMNS[:3], {}, "no numeric column.*identifier: 'order_id'"),
        ([Column("v", "vector", MAX_FEATURES + 1)], {}, "past the limit"),
        ([Column("v" * (MAX_COLUMN_NAME_LENGTH + 1), "number")], {}, "past the limit"),
    ],
)
def test_a_choice_that_cannot_work_says_why(columns, options, message):
    with pytest.raises(SourceError, match=message):
        choose_columns(columns, **options)


def test_names_match_exactly_or_else_loosely():
    source = open_source(pd.DataFrame(columns=["Age", "age", " Spend ", "a", "a"]))
    assert match_columns(["spend", "age", "Age"], source) == [" Spend ", "age", "Age"]
    for name, message in (("AGE", "could be any"), ("a", "2 columns"), ("height", "no column")):
        with pytest.raises(SourceError, match=message):
            match_columns([name], source)
