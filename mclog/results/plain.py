"""Results as strict JSON."""

import math
from dataclasses import fields, is_dataclass
from typing import Any

# Field metadata for what `to_dict` leaves out: tables, and what serves only the display.
NOT_IN_JSON = {"json": False}


def plain(value: Any) -> Any:
    """Nested dicts, lists and scalars. A number beyond the range of a float is None."""
    if is_dataclass(value):
        return {f.name: plain(getattr(value, f.name)) for f in fields(value) if f.metadata.get("json", True)}
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, bytes):
        return value.hex()
    return value if value is None or isinstance(value, int | str) else str(value)
