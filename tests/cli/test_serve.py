import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import transformers
import transformers.cli.serving.model_manager

import riffle8 as r8
from riffle8.tools.conversation import Conversation
from riffle8.tools.sampling import Sampling
from tests.support.checkpoint_files import write_chat_model
from tests.support.serving import free_port, served

SCHEME = "fp8-weight-only"  # coarse enough to change an answer, whatever the batch


@pytest.fixture
def folder(tmp_path, capsys):
    write_chat_model(tmp_path, eos_token_id=3)
    capsys.readouterr()  # transformers' progress bar
    return tmp_path


def test_the_openai_client_is_answered(folder, device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    questions = [f"w{20 + each} w{40 + each}" for each in range(8)]

    def answers_of(**options):
        model = r8.load(folder, SCHEME, device=device, **options)
        return [Conversation(model, tokenizer).say(x, 12, Sampling()).text for x in questions]

    expected = answers_of()
    assert expected != answers_of(skip=["*"])
    options = ("--scheme", SCHEME, "--device", device, "--cache-tokens", 8192)
    with served(folder, *options) as port:
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0)

        def ask(text, model=str(folder), temperature=0, **options):
            messages = [{"role": "user", "content": text}]
            return client.chat.completions.create(
                model=model, messages=messages, max_tokens=12, temperature=temperature, **options
            )

        chunks = [each.choices[0].delta.content for each in ask(questions[0], stream=True)]
        pieces = [each for each in chunks if each]
        assert ("".join(pieces).strip(), len(pieces) > 1) == (expected[0], True)
        with pytest.raises(openai.BadRequestError):
            ask("w20", model="another")
        with pytest.raises(openai.APIStatusError):
            ask("w20", extra_body={"colour": "red"})
        if hasattr(transformers.cli.serving.model_manager, "ModelLoader"):  # not in older releases
            hot = {
                ask("w20", temperature=2, seed=each).choices[0].message.content for each in (1, 2)
            }
            assert len(hot) == 2
            with pytest.raises(openai.BadRequestError) as refusal:
                ask("w20", stop=["w21"])
            assert "does not support `stop`" in refusal.value.response.text
        with ThreadPoolExecutor(8) as pool:
            replies = list(pool.map(ask, questions))
        assert [each.choices[0].message.content.strip() for each in replies] == expected


def test_it_listens_on_loopback_and_batches_by_default(riffle8, folder, monkeypatch):
    calls = []
    monkeypatch.setattr(
        "transformers.cli.serve.Serve.__init__", lambda self, **options: calls.append(options)
    )
    assert riffle8("serve", folder, "--port", free_port(), "--skip", "*.mlp")[0] == 0
    [options] = calls
    assert (options["host"], options["continuous_batching"]) == ("127.0.0.1", True)
    assert options["quantization"] == r8.Riffle8Config(skip=["*.mlp"])


def test_a_mistake_gets_one_line_before_the_server_starts(riffle8, folder, monkeypatch):
    def refusal(*arguments):
        status, out, err = riffle8("serve", *arguments)
        assert (status, out, len(err.splitlines())) == (1, "", 1)
        return err

    monkeypatch.setattr("transformers.cli.serve.Serve.__init__", pytest.fail)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in refusal(folder, "--port", taken.getsockname()[1])
    assert "--host is empty" in refusal(folder, "--host", "")
    assert "unknown scheme" in refusal(folder, "--scheme", "fp4")
    (folder / "model.safetensors").write_bytes(b"")
    assert "is damaged" in refusal(folder)
    monkeypatch.setattr("riffle8.integrations.server.is_serve_available", lambda: False)
    assert "riffle8[serve]" in refusal(folder)
