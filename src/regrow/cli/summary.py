"""The `regrow-summary` command: a table and a plot of the jobs in a results folder."""

from regrow.cli.arguments import command, settings
from regrow.jobs.config import results_folder
from regrow.results.folders import writable

_KEYS = """keys:
  results_dir   where the jobs are (default: results)
  output_dir    where the plots go (default: RESULTS_DIR/summary)
  any setting   selects jobs, as in task=mnist_prune pruner=gradient,dropout"""


def main() -> None:
    with command():
        where = settings("regrow-summary", __doc__, _KEYS)
        results = results_folder(where.pop("results_dir", "results"))
        output = results_folder(where.pop("output_dir", results / "summary"))

        from regrow.figures.summary import summarise
        from regrow.results import Sweep

        summarise(Sweep.load(results, where), writable(output), ("png", "pdf"))


if __name__ == "__main__":
    main()
