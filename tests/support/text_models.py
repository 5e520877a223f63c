"""Tiny encoders and encoder-decoders, with a tokenizer like BERT's."""

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors


def tiny_bert(kind, **fields):
    sizes = {"vocab_size": 211, "hidden_size": 64, "intermediate_size": 128}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.1}
    return getattr(transformers, kind)(transformers.BertConfig(**sizes | fields)).eval()


def tiny_t5(kind):
    sizes = {"vocab_size": 211, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2}
    config = transformers.T5Config(num_heads=4, decoder_start_token_id=0, eos_token_id=3, **sizes)
    return getattr(transformers, kind)(config).eval()


def write_marking_tokenizer(folder):
    """The word "w10" is token 10. A text begins with 1 and ends with 3, and 4 is the mask."""
    vocabulary = {"[MASK]" if i == 4 else f"w{i}": i for i in range(211)}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="w2"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.BertProcessing(("w3", 3), ("w1", 1))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, model_input_names=["input_ids", "token_type_ids"]
    )
    tokenizer.mask_token = "[MASK]"
    tokenizer.save_pretrained(folder)
