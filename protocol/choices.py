"""Choices among words, as people type them."""

from typing import Any

from msgspec import inspect as types


def as_meant(value: Any, kind: Any, path: str = "") -> Any:
    """`value` with each choice spelt as `kind` spells it. Raises for a word that is none of them."""
    return _meant(value, types.type_info(kind), path)


def _meant(value: Any, kind: types.Type, path: str) -> Any:
    match kind, value:
        case types.Metadata(type=inner), _:
            return _meant(value, inner, path)
        case types.UnionType(types=members), _:
            for member in members:
                value = _meant(value, member, path)
        case types.LiteralType(values=allowed), str():
            word = value.strip().lower()
            if word not in allowed:
                raise ValueError(f"`{path}` is one of {', '.join(map(str, allowed))}, not {value[:80]!r}.")
            return word
        case types.StructType(fields=fields), dict():
            known = {field.encode_name: field.type for field in fields}
            return {
                k: _meant(v, known.get(k, types.AnyType()), f"{path}.{k}".lstrip("."))
                for k, v in value.items()
            }
        case types.DictType(value_type=inner), dict():
            return {key: _meant(item, inner, f"{path}.{key}") for key, item in value.items()}
        case types.ListType(item_type=inner) | types.VarTupleType(item_type=inner), list():
            return [_meant(item, inner, path) for item in value]
    return value
