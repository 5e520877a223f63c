import io
import json
import sys
from unittest import mock

import pytest
import transformers

import riffle8 as r8
from riffle8.runtime.quantized_cache import QuantizedLayer
from riffle8.tools.conversation import Conversation
from riffle8.tools.sampling import Sampling
from tests.support.checkpoint_files import write_chat_model

# Only the last answer stays in the prompt, as with templates that drop a model's thoughts.
REWRITING = (
    "{% for m in messages %}{% if m.role == 'user' %}w5 {{ m.content }} w6 "
    "{% else %}w8 {% endif %}{% endfor %}"
)


@pytest.fixture
def folder(tmp_path, capsys):
    write_chat_model(tmp_path)
    capsys.readouterr()  # transformers' progress bar
    return tmp_path


@pytest.fixture
def chat(riffle8, folder, monkeypatch):
    def run(lines, *options):
        monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
        return riffle8("chat", folder, "--max-new-tokens", 4, *options)

    return run


def answers(out):
    return [json.loads(line) for line in out.splitlines()]


def test_it_remembers_until_it_is_cleared(chat):
    lines = ["w20 w21", "", "w22", "/clear ", "w20 w21", "/exit\r", "w23"]
    status, out, err = chat(lines, "--json", "--system", "w30")
    assert "note" not in err
    first, second, again = answers(out)
    assert (status, first["prompt_tokens"], second["prompt_tokens"]) == (0, 6, 13)
    assert again["text"] == first["text"] != second["text"]
    streamed = chat(lines, "--system", "w30")[1].splitlines()
    assert [each.strip() for each in streamed] == [first["text"], second["text"], first["text"]]


@pytest.mark.parametrize(
    ("template", "changes", "tokens_read"),
    [
        (None, {}, 4),
        (REWRITING, {}, 4),
        (None, {"family": "mistral", "sliding_window": 4}, 4),
        (REWRITING, {"family": "mistral", "sliding_window": 4}, 8),
    ],
    ids=["plain", "rewriting", "window", "rewriting-window"],
)
def test_a_kept_cache_changes_no_answer(tmp_path, device, template, changes, tokens_read):
    write_chat_model(tmp_path, template, **changes)
    model = r8.load(tmp_path, "int8-weight-only", device=device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    conversation, lengths = Conversation(model, tokenizer), []
    conversation.say("w20 w21", 5, Sampling())
    embedding = model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1])):
        conversation.say("w22", 5, Sampling())
    assert max(lengths) == tokens_read
    third = conversation.say("w23", 5, Sampling())
    fresh = Conversation(model, tokenizer)
    fresh.messages = conversation.messages[:-2]
    assert fresh.say("w23", 5, Sampling()).text == third.text


def test_sampling_options_reach_both_commands(chat, riffle8, folder):
    def generated(*options):
        arguments = ("--prompt", "w20", "--max-new-tokens", 4, "--json", "--scheme", "int8")
        return json.loads(riffle8("generate", folder, *arguments, *options)[1])["text"]

    hot = ("--temperature", 5, "--seed", 1)
    greedy, sampled = generated("--temperature", 0), generated(*hot)
    assert greedy != sampled != generated("--temperature", 5, "--seed", 2)
    for narrowing in (("--top-k", 1), ("--top-p", 0.001), ("--min-p", 1)):
        assert generated(*hot, *narrowing) == greedy
    assert generated("--repetition-penalty", 0.01) != greedy
    assert answers(chat(["w20"], "--json", "--scheme", "int8", *hot)[1])[0]["text"] == sampled


def test_a_line_that_is_too_long_is_left_out_and_the_chat_goes_on(chat):
    status, out, err = chat(["w20", "w9 " * 700, "w21"], "--json")
    assert (status, [each["prompt_tokens"] for each in answers(out)]) == (1, [3, 10])
    assert "the model's context is 600" in err


def test_ctrl_c_stops_only_the_answer(chat, monkeypatch):
    def interrupt_once(text):
        monkeypatch.setattr(sys.modules["riffle8.cli.chat"], "write_answer", print)
        raise KeyboardInterrupt

    expected = chat(["w21"])[1].split()
    monkeypatch.setattr(sys.modules["riffle8.cli.chat"], "write_answer", interrupt_once)
    status, out, err = chat(["w20", "w21"])
    assert (status, out.split(), "stopped" in err) == (0, expected, True)


def test_an_answer_cannot_steer_the_terminal(chat, riffle8, folder):
    file = folder / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    words = tokenizer["model"]["vocab"]
    tokenizer["model"]["vocab"] = {
        word if number < 10 else f"\x1b[2J[b]é{word}": number for word, number in words.items()
    }
    file.write_text(json.dumps(tokenizer))
    for out in (chat(["w3"])[1], riffle8("generate", folder, "--max-new-tokens", 4)[1]):
        assert "\x1b" not in out
        assert "\\x1b[2J[b]é" in out


def test_an_8_bit_checkpoint_needs_no_scheme(chat, riffle8, folder, tmp_path_factory, monkeypatch):
    riffle8("convert", folder, target := tmp_path_factory.mktemp("fp8"))
    monkeypatch.setattr("sys.stdin", io.StringIO("w20"))
    status, _, err = riffle8("chat", target, "--max-new-tokens", 2)
    assert (status, "note" in err) == (0, False)


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        (None, ("--temperature", "nan"), "--temperature"),
        (None, ("--temperature", 0, "--top-k", 5), "would do nothing"),
        (None, ("--repetition-penalty", 0), "must be above 0"),
        (None, ("--top-p", 2), "--top-p"),
        (None, ("--scheme", "fp4"), "unknown scheme"),
        ("{{ raise_exception('No system role') }}", ("--system", "w9"), "No system role"),
        ("", (), "has no chat template"),
    ],
)
def test_a_mistake_gets_one_line_before_any_loading(chat, folder, template, options, message):
    if template is not None:
        (folder / "chat_template.jinja").write_text(template)
    status, out, err = chat(["w20"], *options)
    assert (status != 0, out, len(err.splitlines())) == (True, "", 1)
    assert message in err


def test_it_keeps_an_8_bit_cache_from_turn_to_turn(chat):
    with mock.patch.object(
        QuantizedLayer, "add", autospec=True, side_effect=QuantizedLayer.add
    ) as add:
        status, _, err = chat(["w20 w21", "w22"], "--cache", "int8")
    assert (status, "(int8-rotated)" in err) == (0, True)
    assert [each.args[1].shape[2] for each in add.call_args_list] == [4, 4, 4, 4]
