"""JSON columns on birchdb's own connections."""

import json
from typing import Any

import orjson


def _dumps(value: Any) -> str:
    """Lists are centres, which may be long. Objects may hold a path that is not valid UTF-8."""
    return orjson.dumps(value).decode() if isinstance(value, list) else json.dumps(value)


def _loads(text: Any) -> Any:
    return orjson.loads(text) if text[:1] in ("[", b"[") else json.loads(text)


ENGINE_OPTIONS: dict[str, Any] = {"json_serializer": _dumps, "json_deserializer": _loads}
