"""Wanda and SparseGPT at 50%, written plainly from their papers, for a Llama-like model of `transformers`."""

import contextlib

import torch
from torch import nn


class Wanda:
    """Sun et al., 2024: each row loses the half with the least |w| times the L2 norm of its input."""

    def __init__(self, weight):
        self.weight, self.squares = weight, torch.zeros(weight.shape[1])

    def add(self, rows):
        self.squares += rows.square().sum(dim=0)

    def prune(self):
        order = (self.weight.abs() * self.squares.sqrt()).argsort(dim=1)
        self.weight.scatter_(1, order[:, : order.shape[1] // 2], 0)


class SparseGpt:
    """Frantar and Alistarh, 2023, Alg. 1: columns are pruned in turn, and the later ones make up for each."""

    COLUMNS, DAMPING = 128, 0.01

    def __init__(self, weight):
        self.weight, self.hessian = weight, torch.zeros(weight.shape[1], weight.shape[1])

    def add(self, rows):
        self.hessian.addmm_(rows.T, rows)

    def prune(self):
        self.hessian.diagonal().add_(self.DAMPING * self.hessian.diagonal().mean())
        factor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(self.hessian)), upper=True)
        for first in range(0, len(factor), self.COLUMNS):
            span = slice(first, first + self.COLUMNS)
            block, own = self.weight[:, span], factor[span, span]
            costs = (block / own.diagonal()).square()
            going, errors = costs <= costs.median(), torch.zeros_like(block)
            for column in range(len(own)):
                errors[:, column] = block[:, column] * going[:, column] / own[column, column]
                block[:, column:].addr_(errors[:, column], own[column, column:], alpha=-1)
            block.masked_fill_(going, 0)
            self.weight[:, span.stop :] -= errors @ factor[span, span.stop :]


@torch.no_grad()
def block_by_block(method, model, batches):
    """Each block is measured on the outputs of the pruned blocks before it. All batches have one shape."""
    hidden, keywords = [], {}

    def catch(block, arguments, given):
        hidden.append(arguments[0])
        keywords.update(given)
        raise StopIteration

    with model.model.layers[0].register_forward_pre_hook(catch, with_kwargs=True):
        for tokens in batches:
            with contextlib.suppress(StopIteration):
                model(tokens, use_cache=False)
    for block in model.model.layers:
        pruners = {layer: method(layer.weight) for layer in block.modules() if isinstance(layer, nn.Linear)}
        with contextlib.ExitStack() as hooks:
            for layer, own in pruners.items():
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, x, own=own: own.add(x[0].flatten(0, 1))))
            for inputs in hidden:
                block(inputs, **keywords)
        for own in pruners.values():
            own.prune()
        hidden = [block(inputs, **keywords) for inputs in hidden]
