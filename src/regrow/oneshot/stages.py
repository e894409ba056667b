"""The order in which one shot measures and changes a model's layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from regrow.criteria import Criterion
from regrow.engine.ranking import Ranking
from regrow.models.blocks import Chain, find_blocks, release_memory
from regrow.models.running import Passes
from regrow.models.weights import Weight
from regrow.oneshot.masks import PackedMasks
from regrow.oneshot.refit import Products, input_products, refitted
from regrow.oneshot.scoring import Scoring, driven
from regrow.views import Needs

Values = dict[Weight, Tensor]


@dataclass
class Shot:
    """One pruning of a frozen model. `run(place)` runs it on one of the `batches`.

    All that is measured is of the unpruned model, whether or not it goes block by block.
    """

    model: nn.Module
    weights: Sequence[Weight]
    run: Callable[[int], object]
    batches: int
    criterion: Criterion
    ranking: Ranking
    sparsity: float
    refit: bool
    not_refitted: list[str] = field(default_factory=list)

    def carry_out(self, blockwise: bool) -> PackedMasks:
        self._masks = PackedMasks({weight.name: weight.parameter for weight in self.weights})
        self._places = {weight: place for place, weight in enumerate(self.weights)}
        local = self.ranking.apart and self.criterion.needs in Needs.INPUTS
        if not local:
            self._score(self.weights, self._whole_passes())
        staged = blockwise and (self.refit or (local and bool(self.criterion.needs)))
        blocks, stages = find_blocks(self.model, self.weights, self.run, self.batches) if staged else ([], {})
        inside = {weight for own in stages.values() for weight in own}
        others = [weight for weight in self.weights if weight not in inside]
        last = self._plan(others, self._whole_passes(), local) if others else {}  # They may feed the blocks.
        chain = Chain(blocks, self.run, self.batches)
        for stop, own in stages.items():
            self._write(own, self._plan(own, chain.passes(stop), local))
        self._write(others, last)
        return self._masks

    def _whole_passes(self) -> Passes:
        return (partial(self.run, place) for place in range(self.batches))

    def _score(self, weights: Sequence[Weight], passes: Passes, run_anyway: bool = False) -> None:
        """Layers that are ranked apart are scored apart, which keeps the arrays small, unless that adds passes."""
        apart = self.ranking.apart and Needs.REPLAY not in self.criterion.needs
        parts = [[weight] for weight in weights] if apart else [weights]
        scorings = [
            Scoring(self.criterion, own, (torch.initial_seed() + self._places[own[0]]) % 2**63, len(parts))
            for own in parts
        ]
        with driven(self.model, scorings) as show:
            if self.criterion.needs or run_anyway:
                show(passes)
            for scoring in scorings:
                masks = scoring.remaining(self.ranking, self.sparsity)[0].split(list(scoring.part.sizes))
                for weight, mask in zip(scoring.weights, masks, strict=True):
                    self._masks.put(weight.name, weight.shaped(mask))

    def _plan(self, weights: Sequence[Weight], passes: Passes, score: bool) -> Values:
        """Scores the weights if that is still to do. Returns the new values of those that it refits."""
        with input_products(self.model, weights if self.refit else ()) as products:
            if score:
                self._score(weights, passes, run_anyway=self.refit)
            elif self.refit:
                for run in passes:
                    run()
        release_memory()
        self.not_refitted += [
            weight.layer_name
            for weight in weights
            if self.refit and not (weight in products or weight.wiring.embedding)
        ]
        return {weight: self._refitted(weight, products.pop(weight)) for weight in list(products)}

    def _refitted(self, weight: Weight, products: Products) -> Tensor:
        rows, mask = weight.matrix(weight.parameter), weight.matrix(self._masks[weight.name])
        return weight.shaped(refitted(weight.layer_name, rows, mask, products))

    def _write(self, weights: Sequence[Weight], values: Values) -> None:
        for weight in weights:
            weight.parameter.copy_(values.get(weight, weight.parameter)).masked_fill_(~self._masks[weight.name], 0)
