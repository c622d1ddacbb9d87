"""Says what is wrong with a JSON Schema, or with a value that should fit one."""

from typing import Any

from turnward.protocol.message import Opaque

BAD_SCHEMA = "the schema cannot be followed"


def schema_fault(schema: Opaque, value: list[Any] | None) -> str | None:
    """What is wrong with the one item in `value`, or with the schema itself."""
    import jsonschema  # It is slow to import.
    import referencing

    try:
        kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        if value is None:
            kind.check_schema(schema)
        else:
            kind(schema, registry=referencing.Registry()).validate(value[0])  # This one fetches no `$ref`.
    except (jsonschema.SchemaError, jsonschema.ValidationError) as error:
        return f"{error.message} - at `{error.json_path}`"
    except (referencing.exceptions.Unresolvable, RecursionError, TypeError, AttributeError) as error:
        return f"{BAD_SCHEMA}: {error}"
    return None
