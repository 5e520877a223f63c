"""Load a model in 8 bits with `from_pretrained`, and let it answer a question."""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

import riffle8 as r8

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = AutoModelForCausalLM.from_pretrained(
    name, quantization_config=r8.Riffle8Config(), device_map="auto"
)
tokenizer = AutoTokenizer.from_pretrained(name)

chat = [{"role": "user", "content": "What is the capital of France?"}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
tokens = model.generate(**inputs.to(model.device), max_new_tokens=30)
print(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
print(f"{model.get_memory_footprint() / 1e6:.0f} MB of weights")
