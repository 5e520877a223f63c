"""Making and editing checkpoints on disk."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import riffle8 as r8
from tests.support import assert_same_packed, tiny_model

FIXTURES = Path(__file__).parents[1] / "fixtures" / "checkpoints"
TOKENS = torch.arange(2, 34).view(2, 16)


@torch.no_grad()
def logits(model, tokens=TOKENS):
    return model(tokens.to(model.device)).logits


def packed_layers(model):
    return {name: each for name, each in model.named_modules() if isinstance(each, r8.Linear)}


def packed_values(model):
    """Each 8-bit matrix, dequantized. Those of experts go by their usual names on disk."""
    values = {name: each.weight.dequantize().cpu() for name, each in packed_layers(model).items()}
    for name, module in model.named_modules():
        if isinstance(module, r8.Experts):
            gates, ups = module.gate_up_proj.dequantize().cpu().chunk(2, 1)
            stacks = {"gate": gates, "up": ups, "down": module.down_proj.dequantize().cpu()}
            for part, stack in stacks.items():
                values |= {f"{name}.{i}.{part}_proj": each for i, each in enumerate(stack)}
    return values


def stored_tensors(folder):
    files = folder.glob("model*.safetensors")
    return {name: each.clone() for file in files for name, each in load_file(file).items()}


def edit_tensors(folder, edit):
    tensors = stored_tensors(folder)
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(read_config(folder) | fields))


def edit_quantization(folder, edit):
    fields = read_config(folder)["quantization_config"]
    edit(fields)
    edit_config(folder, quantization_config=fields)


def assert_same_model(actual, expected):
    assert_same_tensors(actual, expected)
    assert torch.equal(logits(actual), logits(expected))


def assert_same_tensors(actual, expected):
    ours, theirs = actual.state_dict(), expected.state_dict()
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert (type(ours[name]), ours[name].dtype) == (type(tensor), tensor.dtype), name
        if isinstance(tensor, r8.PackedTensor):
            assert_same_packed(ours[name], tensor)
        else:
            assert torch.equal(ours[name], tensor), name


def write_tokenizer(folder):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(211)}, unk_token="w2"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "w5 {{ messages[0].content }}{% if add_generation_prompt %} w6{% endif %}"
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)


def write_chat_model(folder, template=None, **changes):
    """Its words are "w0" to "w210". w5 begins the user's turn, w6 the model's, w7 the system's."""
    write_tokenizer(folder)
    marks = "{'user': 'w5', 'assistant': 'w6', 'system': 'w7'}"
    turns = f"{{% for m in messages %}}{{{{ {marks}[m.role] }}}} {{{{ m.content }}}} {{% endfor %}}"
    (folder / "chat_template.jinja").write_text(template or f"{turns}w6")
    tiny_model(**changes).save_pretrained(folder)
