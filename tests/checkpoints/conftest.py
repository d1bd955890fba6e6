import pytest

from support.adapters import make_adapter
from support.checkpoints import make_checkpoint
from support.hub import serving


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path / "hub-cache") as hub:
        yield hub


@pytest.fixture(scope="session")
def tied(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True, attention_bias=True)


@pytest.fixture(scope="session")
def lora(tiny, tmp_path_factory):
    """A folder with only an adapter for the tiny model, and peft's logits with it."""
    folder = tmp_path_factory.mktemp("lora")
    return folder, make_adapter(folder, tiny)
