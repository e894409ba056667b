"""A pretrained Hugging Face model, which is shrunk and scored but never trained."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from regrow.data import text
from regrow.data.files import fingerprint
from regrow.errors import InputError, whole
from regrow.models.loading import load_resized
from regrow.models.pretrained import import_transformers
from regrow.models.running import evaluating, on_device
from regrow.tasks.base import Task


class Pretrained(Task):
    """Its one epoch shows the calibration data to `BCAP`. Then the model is scored, in float32.

    A text file makes it a causal language model, scored by its perplexity. A .tsv, .csv or .jsonl file with a column
    "label" makes it a classifier, scored by its accuracy.

    Args:
        seeds: A sequence of one seed, which picks the calibration data.
        model: Its name on the Hugging Face hub, or its folder.
        calibration_file: What the units are measured on. It needs no labels.
        test_file: What the model is scored on.
        steps: The sequences or rows to calibrate on. By default 128 sequences, or up to 2,048 rows.
        test_size: Those to score on. By default 32 sequences, or all rows.
        length: The tokens in a sequence, and the most in a row.
        columns: A table's column of text, or the two of a pair. By default the only one beside "label" and an id.

    Example:
        >>> task = Pretrained([0], "language-model", "valid.txt", "test.txt", steps=8, test_size=4, length=16)
        >>> fit(task, BCAP(LeastSquares(share=0.5)))
        >>> task.metrics, task.network.config.intermediate_size
        (('perplexity', 'parameters'), 16)
    """

    def __init__(
        self,
        seeds: Sequence[int],
        model: str,
        calibration_file: str,
        test_file: str,
        steps: int | None = None,
        test_size: int | None = None,
        length: int = 256,
        columns: Sequence[str] | None = None,
    ) -> None:
        calibration, test = (Path(str(file)).expanduser() for file in (calibration_file, test_file))
        labelled, length = text.is_labelled(test), whole("length", length, least=2)
        if text.is_labelled(calibration) != labelled:
            raise InputError(f"{calibration} and {test} must both be running text, or both tables.")
        size = None if test_size is None else whole("test_size", test_size)
        count = (2048 if labelled else 128) if steps is None else whole("steps", steps)
        network, tokenizer = _load(str(model), labelled)
        if length > (longest := getattr(network.config, "max_position_embeddings", None) or length):
            raise InputError(f"{model} takes at most {longest} tokens. Lower task.length.")
        if labelled:
            self.batches = text.labelled_batches(calibration, tokenizer, count, length, None, columns, seeds[0])
            classes = {name: number for number, name in network.config.id2label.items()}
            self.scored = text.labelled_batches(test, tokenizer, size, length, classes, columns)
        elif columns is not None:
            raise InputError(f"{test} is running text, which has no columns. A table ends in .tsv, .csv or .jsonl.")
        else:
            self.batches = text.text_batches(calibration, tokenizer, count, length, seeds[0])
            self.scored = text.text_batches(test, tokenizer, size or 32, length)
        self.metrics = ("accuracy_pct" if labelled else "perplexity", "parameters")
        super().__init__(seeds, sum(len(batch["input_ids"]) for batch in self.batches))
        self.network, self.automatic_optimization = network.train(), False  # Lightning warns of evaluation mode.
        weights = (parameter.detach() for parameter in network.parameters())
        self.fingerprint = fingerprint(*weights, *map(text.content, (calibration, test)))

    def forward(self, batch: text.Batch) -> Any:
        return self.network(**batch, **({"use_cache": False} if self.metrics[0] == "perplexity" else {}))

    def trainer_settings(self) -> dict[str, Any]:
        return {"max_epochs": 1}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """It never steps. A Callback leaves alone the layers that no optimizer has."""
        return torch.optim.SGD(self.parameters(), 0.0)

    def train_dataloader(self) -> Any:
        return torch.utils.data.DataLoader(self.batches, None, collate_fn=lambda batch: (batch,))  # type: ignore[arg-type]

    def training_step(self, batch: tuple[text.Batch]) -> None:
        self.position += len(batch[0]["input_ids"])

    def on_train_epoch_end(self) -> None:
        self.history.add(self.position, **self.assess())

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["pretrained"] = [type(self.network).__name__, self.network.config.to_json_string(use_diff=False)]

    @classmethod
    def plain_network(cls, settings: Mapping[str, Any], checkpoint: Mapping[str, Any], index: int) -> nn.Module:
        kind, state = getattr(import_transformers(), checkpoint["pretrained"][0]), checkpoint["state_dict"]
        model = kind(kind.config_class.from_dict(json.loads(checkpoint["pretrained"][1])))
        return load_resized(model, state, "network.")

    def assess(self) -> dict[str, float]:
        """The model's score, and its size."""
        scores: list[torch.Tensor] = []
        with evaluating(self.network):
            for batch in self.scored:
                inputs = on_device(dict(batch), next(self.parameters()).device)
                labels, tokens = inputs.pop("labels", None), inputs["input_ids"]
                logits = self(inputs).logits
                if labels is None:
                    scores += map(nn.functional.cross_entropy, logits[:, :-1], tokens[:, 1:])
                else:
                    scores += logits.argmax(dim=1) == labels
        mean = torch.stack(scores).cpu().double().mean()
        score = mean.exp() if self.metrics[0] == "perplexity" else 100 * mean
        return {self.metrics[0]: float(score), "parameters": sum(each.numel() for each in self.parameters())}


def _load(name: str, labelled: bool) -> tuple[Any, Any]:
    transformers, what = import_transformers(), "classifier" if labelled else "causal language model"
    kind = transformers.AutoModelForSequenceClassification if labelled else transformers.AutoModelForCausalLM
    name = str(Path(name).expanduser()) if name.startswith("~") else name
    try:
        network, report = kind.from_pretrained(
            name, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} cannot be loaded as a {what}: {str(error).splitlines()[0]}") from error
    if missing := report["missing_keys"]:
        raise InputError(f"{name} is no {what}: it has no {min(missing)}. Use a model that was trained for the task.")
    if not labelled and type(network).__name__ not in (network.config.architectures or [type(network).__name__]):
        raise InputError(f"{name} is a {network.config.architectures[0]}, and no {what}.")
    return network, tokenizer
