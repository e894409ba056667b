"""The `regrow-summary` command: tables and plots of the jobs in a results folder."""

from regrow.cli.arguments import command, settings
from regrow.jobs.config import results_folder
from regrow.results.folders import writable

_KEYS = """keys:
  metric        what to score; by default, what the jobs were run with
  last          the share of each run that is averaged; 0 takes the last value
  direction     min or max, if the metric's name does not tell which is better
  x             a setting or a metric to plot the score against, as in x=task.lr or x=parameters
  baseline      adds paired differences from the jobs with this setting, as in baseline=pruner=none
  also, plot    more metrics for the table, and for the plot against the step
  results_dir   where the jobs are (default: results)
  output_dir    where the CSV, LaTeX and plots go (default: RESULTS_DIR/summary)
  any setting   selects jobs, as in task=mnist_prune pruner=gradient,dropout"""
_QUESTION = ("metric", "last", "direction", "x", "baseline", "also", "plot")


def main() -> None:
    with command():
        given = settings("regrow-summary", __doc__, _KEYS, verbatim=("baseline", "metric", "score.metric"))
        where = {key.removeprefix("score."): value for key, value in given.items()}
        results = results_folder(where.pop("results_dir", "results"))
        output = results_folder(where.pop("output_dir", results / "summary"))
        question = {key: where.pop(key) for key in _QUESTION if key in where}
        for key in {"also", "plot"} & question.keys():
            question[key] = question[key] if isinstance(question[key], list) else [question[key]]

        from regrow.figures.summary import summarise
        from regrow.results import Sweep

        sweep = Sweep.load(results, where, question.get("baseline"))
        summarise(sweep, writable(output, "output_dir"), ("png", "pdf"), **question)


if __name__ == "__main__":
    main()
