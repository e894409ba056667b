"""The `regrow-summary` command: a table and a plot of the jobs in a results folder."""

import argparse

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from regrow.cli.arguments import command
from regrow.errors import InputError
from regrow.folders import writable
from regrow.jobs.config import results_folder


def main() -> None:
    with command():
        parser = argparse.ArgumentParser(prog="regrow-summary", description=__doc__)
        parser.add_argument(
            "settings",
            nargs="*",
            metavar="KEY=VALUE",
            help="results_dir and output_dir, and any setting to select jobs by: task=mnist_prune pruner=gradient,dropout",
        )
        try:
            overrides = OverridesParser.create().parse_overrides(parser.parse_args().settings)
        except HydraException as error:
            raise InputError(f"{str(error).splitlines()[0]}. Arguments have the form KEY=VALUE.") from error
        where = {
            override.key_or_group: list(override.sweep_iterator())
            if override.is_sweep_override()
            else override.value()
            for override in overrides
        }
        results = results_folder(where.pop("results_dir", "results"))
        output = results_folder(where.pop("output_dir", results / "summary"))

        from regrow.figures.summary import summarise
        from regrow.results import Sweep

        summarise(Sweep.load(results, where), writable(output), ("png", "pdf"))
