"""Draws what each head of one layer of a pretrained language model attends to in a sentence."""

import argparse
import math
import sys
from pathlib import Path

import torch
from common import MODEL, MODEL_LAYERS, load_model
from matplotlib.figure import Figure
from transformers import PreTrainedModel

import rapt.transformers

SENTENCE = "The cat did not cross the street because it was too tired."
LAYER = 2
COLUMNS = 4


def weights_of(model: PreTrainedModel, ids: torch.Tensor, layer: int) -> torch.Tensor:
    """(heads, queries, keys)."""
    with torch.no_grad():
        weights: torch.Tensor = model(ids, output_attentions=True).attentions[layer][0]
    return weights


def draw(weights: torch.Tensor, words: list[str], title: str) -> Figure:
    rows = math.ceil(len(weights) / COLUMNS)
    side = 1 + len(words) / 6
    figure = Figure(figsize=(COLUMNS * side, rows * side), layout="constrained")
    figure.suptitle(title)
    for head, of_head in enumerate(weights):
        axes = figure.add_subplot(rows, COLUMNS, head + 1)
        image = axes.imshow(of_head.numpy(), cmap="Blues", vmin=0, vmax=1)
        axes.set_title(f"Head {head}")
        axes.set_xticks(range(len(words)), words, rotation=90, parse_math=False)
        axes.set_yticks(range(len(words)), words, parse_math=False)
    figure.colorbar(image, ax=figure.axes, shrink=0.4, label="Weight")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentence", nargs="?", default=SENTENCE)
    parser.add_argument("--layer", type=int, default=LAYER, choices=range(MODEL_LAYERS))
    parser.add_argument("--output", type=Path, default=Path("attention.png"))
    arguments = parser.parse_args()

    rapt.transformers.register()
    model, tokenizer = load_model()
    if tokenizer is None:
        sys.exit("Seeded weights would show nothing.")
    model.set_attn_implementation("rapt")
    ids = tokenizer(arguments.sentence, return_tensors="pt").input_ids
    if not 1 <= ids.shape[1] <= 64:
        parser.error(f"the sentence has {ids.shape[1]} tokens; expected 1 to 64")
    words = [str(tokenizer.decode(token)).strip() for token in ids[0]]
    title = f"{MODEL}, layer {arguments.layer}: each row's query weighs the keys across"
    draw(weights_of(model, ids, arguments.layer), words, title).savefig(arguments.output)
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    main()
