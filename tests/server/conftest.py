import pytest

from support.chats import ROOMY, make_chat_checkpoint, published_template
from support.checkpoints import TEMPLATE
from support.engines import assert_idle, engine, eventually


@pytest.fixture(scope="session")
def chat_checkpoint(tmp_path_factory):
    return make_chat_checkpoint(tmp_path_factory.mktemp("chat"))


@pytest.fixture(scope="module")
def shared_engine(chat_checkpoint):
    with engine(chat_checkpoint, **ROOMY) as llm:
        yield llm


@pytest.fixture
def llm(shared_engine):
    shared_engine.tokenizer.chat_template = TEMPLATE
    yield shared_engine
    eventually(lambda: not shared_engine.state.requests and not shared_engine.stats().pages_in_use)
    assert_idle(shared_engine)


@pytest.fixture(scope="module")
def shared_server(shared_engine):
    with shared_engine.serve(name="tiny") as server:
        yield server


@pytest.fixture
def server(llm, shared_server):
    return shared_server


@pytest.fixture
def client(server):
    """It checks every response against the client's own types."""
    import openai

    with openai.OpenAI(base_url=server.url, api_key="none", max_retries=0, _strict_response_validation=True) as client:
        yield client


@pytest.fixture
def lenient_client(client):
    """The client's types allow no null in an unfinished text chunk, or for an echoed prompt's first token.

    The protocol's description has both.
    """
    client._strict_response_validation = False
    return client


@pytest.fixture
def speaking(llm):
    """Gives the engine a family's published chat template."""
    return lambda family: setattr(llm.tokenizer, "chat_template", published_template(family))
