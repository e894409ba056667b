"""The update rules with which work on the loss of plasticity compares itself.

g is the gradient, a the optimizer's step size, and n standard normal noise.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from regrow.driver.layers import ModelLayers
from regrow.driver.network import ModelNetwork
from regrow.engine import Method
from regrow.errors import InputError, fraction, positive
from regrow.models.layers import Selection
from regrow.ops import updates
from regrow.ops.updates import Elementwise, Layer, Step
from regrow.optimizers.base import UpdateRule
from regrow.views import Network
from regrow.views.network import Layers, Saved


class L2Init(UpdateRule):
    """Adds `strength` * (w - w0) to the gradient, where w0 is the weight as the run found it (Kumar et al., 2023).

    Args:
        strength: Of the pull towards w0.
        layers: Names, patterns or types. By default, all that an optimizer trains, but for embeddings.
        exclude: Names, patterns or types of layers to leave alone.

    Example:
        >>> before = model[0].weight.clone()
        >>> _ = train(model, L2Init(strength=10))
        >>> torch.allclose(model[0].weight, before, atol=0.05)
        True
    """

    def __init__(self, strength: float = 0.01, layers: Selection = None, exclude: Selection = None) -> None:
        super().__init__(layers, None, exclude)
        self.strength = positive("strength", strength)

    def first_memory(self, parameters: Tensor) -> Tensor:
        return parameters

    def adjust(self, layers: Sequence[Layer], step: Step) -> None:
        for layer in layers:
            layer.gradients.add_(layer.weights - layer.memory[:, 0], alpha=self.strength)

    def for_kernel(self) -> Elementwise:
        return Elementwise(updates.PULL, (self.strength,), self.memory)


class ShrinkAndPerturb(UpdateRule):
    """Before each update, w <- (1 - a * shrink) * w - a * sigma * n (Ash and Adams, 2020).

    The noise is that of Elsayed and Mahmood (2024). Other papers draw it from the initial distribution.

    Args:
        shrink: As a weight decay.
        sigma: The standard deviation of the noise, as a gradient.
        layers: Names, patterns or types. By default, all that an optimizer trains, but for embeddings.
        seed: Of the noise. By default, torch's initial seed.
        exclude: Names, patterns or types of layers to leave alone.

    Example:
        >>> _ = train(model, ShrinkAndPerturb(shrink=10, sigma=0.01))
        >>> bool(model[0].weight.abs().max() < 0.01)
        True
    """

    def __init__(
        self,
        shrink: float = 0.01,
        sigma: float = 0.05,
        layers: Selection = None,
        seed: int | None = None,
        exclude: Selection = None,
    ) -> None:
        super().__init__(layers, seed, exclude)
        self.shrink, self.sigma = positive("shrink", shrink, zero=True), positive("sigma", sigma, zero=True)

    def adjust(self, layers: Sequence[Layer], step: Step) -> None:
        for layer in layers:
            layer.weights.mul_(1 - layer.lr * self.shrink).sub_(self.noise(layer, step) * (layer.lr * self.sigma))

    def for_kernel(self) -> Elementwise:
        return Elementwise(updates.PERTURB, (self.sigma, self.shrink), self.memory)


class WeightClipping(UpdateRule):
    """After each update, clamps the weights and biases to +-bound / sqrt(fan-in) (Elsayed et al., 2024).

    Args:
        bound: As a multiple of the limit of PyTorch's default initialisation.
        layers: Names, patterns or types. By default, all that an optimizer trains, but for embeddings.
        exclude: Names, patterns or types of layers to leave alone.

    Example:
        >>> _ = train(model, WeightClipping(bound=0.5))
        >>> model[2].weight.abs().max().item()  # The layer has 16 inputs.
        0.125
    """

    def __init__(self, bound: float = 2.0, layers: Selection = None, exclude: Selection = None) -> None:
        super().__init__(layers, None, exclude)
        self.bound = positive("bound", bound)

    def constrain(self, layers: Sequence[Layer]) -> None:
        for layer in layers:
            layer.weights.clamp_(-(limit := self.bound / math.sqrt(layer.fan_in)), limit)

    def for_kernel(self) -> Elementwise:
        return Elementwise(updates.CLIP, (self.bound,), self.memory)


class UPGD(UpdateRule):
    """Utility-based perturbed gradient descent (Elsayed and Mahmood, 2024), on top of `torch.optim.SGD`.

    w <- (1 - a * shrink) * w - a * (g + sigma * n) * (1 - s), so useful weights are spared. With a trace u of -w * g,
    s = sigmoid(u / (1 - decay^t) / max u). The maximum is over all the layers that the optimizer trains.

    Args:
        decay: Of the trace u.
        shrink: As a weight decay.
        sigma: The standard deviation of the noise, as a gradient.
        layers: Names, patterns or types. By default, all that an optimizer trains, but for embeddings.
        seed: Of the noise. By default, torch's initial seed.
        exclude: Names, patterns or types of layers to leave alone.

    Example:
        >>> _ = train(model, upgd := UPGD(decay=0.9))
        >>> upgd.memory.shape  # The trace u, for each weight and bias.
        torch.Size([1, 1, 178])
    """

    slots = 1

    def __init__(
        self,
        decay: float = 0.9999,
        shrink: float = 0.01,
        sigma: float = 0.1,
        layers: Selection = None,
        seed: int | None = None,
        exclude: Selection = None,
    ) -> None:
        super().__init__(layers, seed, exclude)
        self.decay = fraction("decay", decay, zero=True)
        self.shrink, self.sigma = positive("shrink", shrink, zero=True), positive("sigma", sigma, zero=True)

    def check(self, network: Network, methods: Sequence[Method]) -> None:
        super().check(network, methods)
        for optimizer in self.part.optimizers if isinstance(self.part, ModelLayers) else ():
            if not isinstance(optimizer, torch.optim.SGD):
                name = type(optimizer).__name__
                raise InputError(f"UPGD scales the gradients, which {name} may undo. Use torch.optim.SGD.")

    def adjust(self, layers: Sequence[Layer], step: Step) -> None:
        traces = [
            layer.memory[:, 0].mul_(self.decay).addcmul_(layer.weights, layer.gradients, value=self.decay - 1)
            for layer in layers
        ]
        largest = torch.stack([trace.amax(dim=(1, 2), keepdim=True) for trace in traces]).amax(dim=0).clamp(min=1e-30)
        scale = largest * -_mass(self.decay, step)
        for layer, trace in zip(layers, traces, strict=True):
            exposed = (trace / scale).sigmoid_()
            layer.gradients.add_(self.noise(layer, step), alpha=self.sigma).mul_(exposed)
            layer.weights.mul_(1 - layer.lr * self.shrink)

    def for_kernel(self) -> Elementwise:
        return Elementwise(updates.GATE, (self.sigma, self.shrink, self.decay), self.memory)


class Adam(UpdateRule):
    """Adam (Kingma and Ba, 2015) for the plasticity tasks. A torch model takes `torch.optim.Adam` instead.

    The task's `l2` is decoupled, as in AdamW. The moments of a weight that starts anew are cleared.

    Args:
        betas: The decays of the traces of g and of g^2.
        eps: Added to the root of the second.

    Example:
        >>> task = SlowRegression([0], steps=2000, log_every=1000, lr=0.001)
        >>> fit(task, Adam())
        >>> first, second = task.history.values()[:, 0, 0]
        >>> bool(second < first)
        True
    """

    slots, restarts = 2, True

    def __init__(self, betas: Sequence[float] = (0.9, 0.999), eps: float = 1e-8) -> None:
        super().__init__()
        if not isinstance(betas, Sequence) or len(betas) != 2:
            raise InputError(f"betas must be two decays such as [0.9,0.999], not {betas!r}.")
        self.betas, self.eps = [fraction("Each of betas", beta, zero=True) for beta in betas], positive("eps", eps)

    def choose(self, network: Network, saved: Saved) -> Layers:
        if isinstance(network, ModelNetwork):
            raise InputError("regrow's Adam serves the plasticity tasks. Give your model torch.optim.Adam instead.")
        return super().choose(network, saved)

    def adjust(self, layers: Sequence[Layer], step: Step) -> None:
        (first, second), masses = self.betas, [_mass(beta, step) for beta in self.betas]
        for layer in layers:
            mean = layer.memory[:, 0].lerp_(layer.gradients, 1 - first) / masses[0]
            square = layer.memory[:, 1].lerp_(layer.gradients.square(), 1 - second) / masses[1]
            torch.div(mean, square.sqrt_().add_(self.eps), out=layer.gradients)

    def for_kernel(self) -> Elementwise:
        return Elementwise(updates.ADAM, (*self.betas, self.eps), self.memory)


def _mass(decay: float, step: Step) -> float | Tensor:
    """Of a trace that began at 0. Float32 would lose most of its digits in the first steps."""
    return 1 - decay ** (step.double() if isinstance(step, Tensor) else step)
