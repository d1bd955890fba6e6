"""Each field of `SamplingParams` and `EngineConfig` is declared once, and the rest follows from the declaration."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest
from absl import flags

from mirjax import EngineConfig, InvalidArgumentError, SamplingParams
from mirjax.cli.config_flags import define_config
from mirjax.cli.sampling_flags import define_sampling
from mirjax.config import CONFIG_FIELDS
from mirjax.config.declaration import SettingDeclaration
from mirjax.types.fields import declarations
from mirjax.types.params import PARAM_FIELDS, Flag, ParamDeclaration

DOCS = Path(__file__).parents[2] / "docs"
both_classes = pytest.mark.parametrize("cls", [SamplingParams, EngineConfig])


@pytest.mark.parametrize(("cls", "kind"), [(SamplingParams, ParamDeclaration), (EngineConfig, SettingDeclaration)])
def test_every_field_is_declared_with_a_sentence_of_help(cls, kind):
    for field in dataclasses.fields(cls):
        declared = declarations(cls)[field.name]
        assert isinstance(declared, kind) and declared.help.endswith("."), field.name


@both_classes
def test_a_field_without_a_declaration_is_refused(cls):
    extended = dataclasses.make_dataclass("Extended", [("novel", int, 0)], bases=(cls,), frozen=True, kw_only=True)
    with pytest.raises(TypeError, match=r"Extended\.novel has no check or help"):
        declarations(extended)


@both_classes
def test_every_default_passes_its_check_unchanged(cls):
    for name, declared in declarations(cls).items():
        if declared.default is not None:
            assert repr(declared.validate(name, declared.default)) == repr(declared.default), name


@both_classes
def test_every_field_refuses_a_value_of_no_use_and_names_itself(cls):
    for name in declarations(cls):
        with pytest.raises(InvalidArgumentError, match=f"^{name} must be"):
            cls(**{name: object()})


@both_classes
def test_help_describes_every_field(cls):
    text = " ".join(inspect.getdoc(cls).split())
    for name, declared in declarations(cls).items():
        assert f" {name}: {declared.description}" in text


@both_classes
def test_the_docs_name_every_field(cls):
    text = "\n".join(page.read_text(encoding="utf-8") for page in DOCS.rglob("*.md"))
    # As code: after a backtick, or as a keyword argument.
    missing = [name for name in declarations(cls) if not re.search(rf"`{name}\b|\b{name}=", text)]
    assert not missing, f"describe {', '.join(missing)} in the docs"


def test_the_flags_follow_the_declarations():
    values = flags.FlagValues()
    define_sampling(values)
    define_config(values)
    params = {name: declared for name, declared in PARAM_FIELDS.items() if declared.flag is not Flag.NONE}
    expected = params | {f"config.{name}": declared for name, declared in CONFIG_FIELDS.items()}
    assert set(values) == {*expected, "config"}
    for name, declared in expected.items():
        assert declared.help in values[name].help
    assert "whole, partial, off" in values["config.preemption"].help
