import anthropic
import openai
import pytest
from support.files import CHAT_TEMPLATE
from support.scripted import scripted_server


@pytest.fixture(scope="session")
def flagship_template():
    return str(CHAT_TEMPLATE)


@pytest.fixture(scope="module")
def scripted(flagship_template):
    with scripted_server(chat_template_file=flagship_template) as client:
        yield client


@pytest.fixture
def sdk(http):
    """OpenAI's, for the module's `http`. It checks each reply against its own types."""
    url = str(http.base_url.join("/v1"))
    with openai.OpenAI(base_url=url, api_key="none", max_retries=0, _strict_response_validation=True) as client:
        yield client


@pytest.fixture
def claude(http):
    url = str(http.base_url)
    with anthropic.Anthropic(base_url=url, api_key="none", max_retries=0, _strict_response_validation=True) as client:
        yield client
