"""Search with 8-bit embeddings, then save the model and load it again by its folder."""

import argparse

from sentence_transformers import SentenceTransformer

import riffle8 as r8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", help="the folder to write")
parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
options = parser.parse_args()

model = SentenceTransformer(options.model, model_kwargs={"quantization_config": r8.Riffle8Config()})
model.save(options.output)

r8.enable()  # from here on, an 8-bit checkpoint needs no config
model = SentenceTransformer(options.output)

texts = [
    "Yeast makes dough rise.",
    "A riffle is a shallow part of a stream.",
    "Owls hunt at night.",
]
scores = model.similarity(model.encode("Where is a river easy to cross?"), model.encode(texts))
print(texts[scores.argmax()])
