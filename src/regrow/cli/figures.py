"""The `regrow-figures` command: runs the experiments that are missing, draws their figures, and writes a report."""

import shlex
import sys
import textwrap
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from regrow import machine
from regrow.cli.arguments import command, settings
from regrow.cli.run import launch
from regrow.errors import InputError, Stopped, flag, one_of
from regrow.jobs.config import packaged, results_folder
from regrow.jobs.experiments import decisive, quoted, searches_behind
from regrow.results.folders import digest, writable

_KEYS = """keys:
  scale         quick (default; reduced, minutes) or full (as the papers did, hours)
  figures       a list such as [fig4_1,fig6_2]; by default all that need no Fashion-MNIST; or all
  search        true runs the searches first, and uses their choices in place of those that ship
  results_dir   where the jobs go (default: results)
  output_dir    where the figures go (default: RESULTS_DIR/figures/SCALE)
  NAME.KEY      an override for one experiment, as in fig4_2.runs=10; a +, ++ or ~ goes before NAME
  any other     an override for all of them, as in data_dir=... or hydra/launcher=joblib"""
_OWN_KEYS = ("scale", "figures", "search", "results_dir", "output_dir")


def main() -> None:
    with command():
        scales: Any = OmegaConf.to_container(packaged("scales.yaml"), resolve=True)
        known = [name for name in scales if not name.startswith("search")]
        keys = f"{_KEYS}\n\n{textwrap.fill('figures: ' + ', '.join(known), 110, subsequent_indent='  ')}"
        _Figures(settings("regrow-figures", __doc__, keys, _OWN_KEYS), scales, known).make()


class _Figures:
    def __init__(self, given: dict[str, Any], scales: dict[str, Any], known: list[str]) -> None:
        self.scales = scales
        self.scale = one_of("scale", given.pop("scale", "quick"), ("quick", "full"))
        self.search = flag("search", given.pop("search", False))
        self.results = writable(results_folder(given.pop("results_dir", "results")))
        output = results_folder(given.pop("output_dir", self.results / "figures" / self.scale))
        self.output = writable(output, "output_dir")
        wanted = given.pop("figures", [name for name in known if not self.scales[name].get("optional")])
        wanted = known if wanted == "all" else wanted if isinstance(wanted, list) else [wanted]
        self.names = [one_of("Each of figures", name, known) for name in dict.fromkeys(wanted)]
        if not self.names:
            raise InputError("figures is empty. Name some, as in figures=[fig4_1].")
        self.overrides, self.failures = given, dict[str, str]()

    def make(self) -> None:
        from regrow.figures import report
        from regrow.results import Sweep

        arms = (packaged(f"experiment/{name}.yaml").hydra.sweeper.arms for name in self.names)
        searches = list(dict.fromkeys(search for own in arms for search in searches_behind(own))) if self.search else []
        self._announce([*searches, *self.names])
        for name in searches:
            self._run(name)
        for name in self.names:
            if self._run(name):
                sweep = Sweep.listed(self.results, self._manifest(name))
                line = shlex.join(["regrow", "-m", *decisive(self._arguments(name))])
                report.section(name, sweep, self.output, line, reduced=self.scale == "quick")
        print(f"\nReport: {report.write(self.output, self.failures)}")
        if self.failures:
            raise InputError(f"Not made: {', '.join(self.failures)}. The same command runs only what is left.")

    def _announce(self, names: list[str]) -> None:
        left = [name for name in names if not self._manifest(name).exists()]
        minutes = sum(self.scales[name]["core_minutes"] for name in left) / machine.cores()
        estimate = (
            f"about {minutes:.0f} minutes here from scratch, at the papers' seed counts"
            if self.scale == "full"
            else "a few minutes"
        )
        print(f"{len(left)} of {len(names)} experiments to run" + f": {estimate}" * bool(left), flush=True)

    def _arguments(self, name: str) -> list[str]:
        shared, own = {}, {}
        for key, value in self.overrides.items():
            experiment = key.lstrip("+~").partition(".")[0]
            if experiment == name:
                own[key.replace(f"{name}.", "", 1)] = value
            elif experiment not in self.scales:
                shared[key] = value
        chosen = shared | own
        reductions = shlex.split(self.scales[name]["quick"]) if self.scale == "quick" else []
        own_searches = ["hydra.sweeper.use_own_searches=true"] * self.search
        kept = [text for text in reductions if text.partition("=")[0] not in chosen]
        # To Hydra, `~KEY=` deletes the key only if its value is the empty string.
        given = [key if key.startswith("~") and not value else f"{key}={value}" for key, value in chosen.items()]
        return [f"experiment={name}", *kept, *own_searches, *given]

    def _manifest(self, name: str) -> Path:
        return writable(self.results / "sweeps") / f"{name}-{digest(decisive(self._arguments(name)))}.json"

    def _run(self, name: str) -> bool:
        print(f"\n== {name}", flush=True)
        places = f"results_dir={quoted(self.results)}", f"hydra.sweeper.manifest={quoted(self._manifest(name))}"
        try:
            launch(["-m", *self._arguments(name), *places])
        except Stopped:
            raise
        except SystemExit as failure:
            self.failures[name] = failure.code if isinstance(failure.code, str) else "Its overrides were refused."
            print(self.failures[name], file=sys.stderr)
        return name not in self.failures


if __name__ == "__main__":
    main()
