"""Jobs with known rows, made in memory. Composing a real config takes a hundred times as long."""

import numpy as np
import pandas as pd
import yaml

from regrow.results import Result, Sweep

GROUPS = ("task", "data", "pruner", "estimator", "generator", "growth", "schedule")


def config_of(line, runs=2):
    """Laid out as `conf` would lay it out, from overrides such as "pruner=magnitude task.lr=0.1"."""
    config = {group: {"_name_": "none"} for group in GROUPS} | {"task": {"_name_": "toy"}, "trainer": {}}
    config |= {"callbacks": {}, "seed": 0, "runs": runs, "steps": 100, "kernels": True}
    config["score"] = {"metric": None, "last": 0}
    for word in line.split():
        key, value = word.split("=", 1)
        *parents, last = (f"{key}._name_" if key in GROUPS else key).split(".")
        node = config
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = yaml.safe_load(value)
    if config["pruner"]["_name_"] != "none":
        timing = {key: value for key, value in config["schedule"].items() if key != "_name_"}
        handed = {"_target_": "regrow.callbacks.WeightPruner", "criterion": config["pruner"], **timing}
        config["callbacks"]["pruner"] = handed | config["callbacks"].get("pruner", {})
    if config["estimator"]["_name_"] != "none":
        handed = {"_target_": "regrow.callbacks.Decorrelator", "estimator": config["estimator"]}
        config["callbacks"]["estimator"] = config["decorrelator"] = handed | config.get("decorrelator", {})
    return config


class Job(Result):
    """Each metric has an entry for each seed: its one value, or its values at the steps 10, 20 and so on."""

    finished = True

    def __init__(self, line="", methods=(), data="", diverged=(), folder="job", **metrics):
        super().__init__(folder)
        columns = {name: np.array(own, float).reshape(len(own), -1) for name, own in (metrics or {"mse": [1]}).items()}
        runs, length = next(iter(columns.values())).shape
        self.config = config_of(line, runs)
        self.provenance = {"methods": dict(methods), "data": data, "run_id": "", "versions": {}, "hardware": {}}
        seeds, steps = np.repeat(self.seeds, length), np.tile(10 * np.arange(1, length + 1), runs)
        columns = {name: own.ravel() for name, own in columns.items()}
        self.metrics = pd.DataFrame({"seed": seeds, "step": steps, **columns, "diverged": np.isin(seeds, diverged)})

    def store(self, folder):
        folder.mkdir()
        (stored := Result(folder)).describe(self.config, self.provenance)
        stored.finish(self.metrics, {}, self.provenance)
        return stored


def compared(*jobs, **question):
    return Sweep.of(jobs).compare(**question)["toy"]
