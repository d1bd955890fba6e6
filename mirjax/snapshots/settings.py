"""How a config is stored, how a restored or forked engine inherits it, and which changes the KV cache survives.

The rule for each field is declared on the field, in `mirjax/config/engine.py`.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from mirjax.config import CONFIG_FIELDS, EngineConfig, OnChange, ResolvedConfig, Trait, fields_with
from mirjax.fingerprint import fingerprint_code
from mirjax.types.errors import InvalidArgumentError

# The stored form of a user's object or function is `{_USER_CODE_TAG: its name}`.
_USER_CODE_TAG = "own"


def described(config: EngineConfig) -> dict[str, Any]:
    """The config's fields as values that can be stored. Of a user's object or function, that is only the name."""
    values = config.to_dict()
    for field in fields_with(Trait.USER_CODE):
        if isinstance(code := values[field], Mapping):
            # The KV cache depends on what the hooks do, and not only on their names.
            labels = (f"{fingerprint_code(code[site]).label} at {site}" for site in sorted(code))
            values[field] = {_USER_CODE_TAG: ", ".join(labels)}
        elif not isinstance(code, str | None):
            values[field] = {_USER_CODE_TAG: getattr(code, "__qualname__", type(code).__qualname__)}
    return values | {"image_options": config.image_options and dict(config.image_options)}


def config_from(values: Mapping[str, Any], fields: Mapping[str, Any], call: str) -> EngineConfig:
    """Rebuilds a config from the `values` that `described` gave, without those of the host's fields.

    `fields` are the caller's overrides. They must supply the user's code again, or the error names the `call`.
    """
    user_code = {
        field: values[field][_USER_CODE_TAG]
        for field in fields_with(Trait.USER_CODE)
        if isinstance(values.get(field), dict)
    }
    if missing := [field for field in user_code if field not in fields]:
        missing.sort(key=lambda field: field != "policy")  # The commonest comes first in the message.
        had = " and ".join(f"the {field} {user_code[field]}" for field in missing)
        raise InvalidArgumentError(
            f"the engine had {had}, and code of your own cannot be stored; "
            f"give {', '.join(f'{field}=...' for field in missing)} to {call}"
        )
    skipped = {*user_code, *fields_with(Trait.HOST)}
    return EngineConfig(**{name: value for name, value in values.items() if name not in skipped}).replace(**fields)


def with_sizes(asked: EngineConfig, before: Mapping[str, Any], given: Iterable[str]) -> EngineConfig:
    """Fills in the sizes that the first engine chose `before`, so that its pages fit the new one.

    A size is left to be chosen anew if the caller has `given` it, or a field that it depends on.
    """
    given = set(given)
    if isinstance(asked.attention, str) != isinstance(before["attention"], str):
        given.add("cache_bytes")  # A custom attention has other pools, so their sizes do not carry over.
    inherited = {
        name: before[name]
        for name, field in CONFIG_FIELDS.items()
        if field.inherit_unless is not None and given.isdisjoint((name, *field.inherit_unless))
    }
    return asked.replace(**inherited)


def require_unchanged(names: Iterable[str], fields: Mapping[str, Any], before: Mapping[str, Any], why: str) -> None:
    """Raises if the caller's `fields` give one of `names` another value than it had `before`."""
    checked = EngineConfig().replace(**fields)
    for name in names:
        if name in fields and getattr(checked, name) != before[name]:
            raise InvalidArgumentError(f"{name} cannot change from {before[name]!r} to {fields[name]!r}, as {why}")


def changes(before: Mapping[str, Any], after: Mapping[str, Any], config: ResolvedConfig) -> list[str]:
    """The changed fields that force the new engine to recompute its requests. Its `config` has the values `after`."""
    carried = {OnChange.CARRY}
    if not any(pool.window for pool in config.pools):
        carried.add(OnChange.CARRY_WITHOUT_WINDOWS)
    if isinstance(before["attention"], str) and isinstance(after["attention"], str):
        carried.add(OnChange.CARRY_BETWEEN_KERNELS)
    # A snapshot that is older than a field had its default.
    changed = (name for name, value in after.items() if before.get(name, CONFIG_FIELDS[name].default) != value)
    return [name for name in changed if CONFIG_FIELDS[name].on_change not in carried]
