"""Prunes a language model by one method, in a process of its own, and prints what it measured as JSON."""

import argparse
import ctypes
import json
import math
import time
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import one_shot_peers as peers

LENGTH, SCORED = 256, 32


def loss(model, tokens):
    return model(tokens, labels=tokens, use_cache=False).loss


def ours(criterion, model, batches, **settings):
    import regrow
    from regrow import criteria

    regrow.prune_weights(
        model, batches, getattr(criteria, criterion)(), layers="model.layers", forward=loss, **settings
    )


METHODS = {
    "dense": lambda model, batches: None,
    "wanda": partial(peers.block_by_block, peers.Wanda),
    "sparsegpt": partial(peers.block_by_block, peers.SparseGpt),
    "activation": partial(ours, "Activation", sparsity=0.5),
    "activation-no-refit": partial(ours, "Activation", sparsity=0.5, refit=False),
    "activation-2:4": partial(ours, "Activation", pattern="2:4"),
}


def sequences(tokenizer, path, count, between=False):
    """Evenly spaced. `between` gives others, from the middle of the gaps."""
    lines = path.read_text().splitlines(keepends=True)
    tokens = torch.tensor([token for line in lines for token in tokenizer(line).input_ids])
    gap = (len(tokens) - LENGTH) // count
    starts = [place * gap + between * (gap // 2 + 2 * LENGTH) for place in range(count)]
    return [tokens[None, start : start + LENGTH].clone() for start in starts]


def megabytes(key):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 / 1e6 for line in lines if line.startswith(key))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=METHODS)
    parser.add_argument("texts", type=Path, help="the folder of wikitext-2's valid.txt and test.txt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--sequences", type=int, default=128, help="to calibrate on")
    parser.add_argument("--tuning", action="store_true", help="score on other parts of valid.txt, not on test.txt")
    options = parser.parse_args()
    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    batches = sequences(tokenizer, options.texts / "valid.txt", options.sequences)
    name, count = ("valid.txt", SCORED // 4) if options.tuning else ("test.txt", SCORED)
    scored = sequences(tokenizer, options.texts / name, count, between=options.tuning)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval()

    ctypes.CDLL(None).malloc_trim(0)  # What loading has freed would otherwise hide a method's own memory.
    Path("/proc/self/clear_refs").write_text("5")  # The peak counts from here.
    loaded, began = megabytes("VmRSS"), time.process_time()
    METHODS[options.method](model, batches)
    measured = {"seconds": time.process_time() - began, "loaded": loaded, "peak": megabytes("VmHWM")}

    weights = [weight for weight in model.model.layers.parameters() if weight.dim() == 2]
    measured["sparsity"] = sum(int((weight == 0).sum()) for weight in weights) / sum(map(torch.numel, weights))
    with torch.no_grad():
        measured["perplexity"] = math.exp(sum(float(loss(model, tokens)) for tokens in scored) / len(scored))
    print(json.dumps(measured))


if __name__ == "__main__":
    main()
