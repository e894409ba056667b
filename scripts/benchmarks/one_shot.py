"""Prunes SmolLM2 to 50% in one shot, beside llm-compressor's Wanda and SparseGPT. Linux only.

It needs `transformers`, `llmcompressor==0.14.0.1`, and wikitext-2/valid.txt and test.txt under REGROW_DATA_DIR.
"""

import math
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.costs import cost_of

_MODEL, _LENGTH, _SCORED = "HuggingFaceTB/SmolLM2-135M-Instruct", 256, 32


def _loss(model, tokens):
    return model(tokens, labels=tokens, use_cache=False).loss


def _ours(criterion, model, batches, **settings):
    import regrow
    from regrow import criteria

    regrow.prune_weights(model, batches, getattr(criteria, criterion)(), 0.5, forward=_loss, **settings)


def _peer(modifier, model, batches):
    import datasets
    import llmcompressor
    from llmcompressor.modifiers import pruning

    rows = [{"input_ids": tokens[0].tolist(), "attention_mask": [1] * _LENGTH} for tokens in batches]
    llmcompressor.oneshot(
        model=model,
        dataset=datasets.Dataset.from_list(rows),
        recipe=getattr(pruning, modifier)(sparsity=0.5, targets=["Linear"], ignore=["re:.*lm_head"]),
        max_seq_length=_LENGTH,
        num_calibration_samples=len(rows),
    )


_METHODS = {
    "Dense": lambda model, batches: None,
    "Wanda": partial(_peer, "WandaPruningModifier"),
    "SparseGPT": partial(_peer, "SparseGPTModifier"),
    "`Activation()`": partial(_ours, "Activation"),
    "`Activation()`, `anchor=False`": partial(_ours, "Activation", anchor=False),
    "`Magnitude()`": partial(_ours, "Magnitude"),
    "`Signed()`": partial(_ours, "Signed"),
}
_RUNS = [*((name, 4) for name in _METHODS), *((name, 128) for name in ("Wanda", "SparseGPT", "`Activation()`"))]


def _sequences(tokenizer, name, count):
    """Evenly spaced."""
    import torch

    lines = (Path(os.environ["REGROW_DATA_DIR"]) / "wikitext-2" / name).read_text("utf-8").splitlines(keepends=True)
    tokens = torch.tensor([token for line in lines for token in tokenizer(line).input_ids])
    gap = (len(tokens) - _LENGTH) // count
    return [tokens[None, place * gap : place * gap + _LENGTH].clone() for place in range(count)]


def _measure(method, sequences):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(1)
    tokenizer = AutoTokenizer.from_pretrained(_MODEL)
    batches, scored = _sequences(tokenizer, "valid.txt", sequences), _sequences(tokenizer, "test.txt", _SCORED)
    model = AutoModelForCausalLM.from_pretrained(_MODEL, dtype=torch.float32).eval()
    seconds, peak = cost_of(partial(_METHODS[method], model, batches))
    with torch.no_grad():
        perplexity = math.exp(sum(float(_loss(model, tokens)) for tokens in scored) / len(scored))
    return f"{perplexity:.1f}", f"{seconds:.0f}", f"{peak:.2f}"


def perplexities(bench):
    """Each in a process of its own."""
    yield "Method", "Tokens", "Perplexity", "Seconds", "Peak GB"
    for method, sequences in _RUNS:
        output = subprocess.check_output([sys.executable, "-m", __name__, method, str(sequences)], text=True)
        yield method, f"{sequences * _LENGTH:,}", *output.splitlines()[-1].split()


if __name__ == "__main__":
    print(*_measure(sys.argv[1], int(sys.argv[2])))
