_target_: hydra_plugins.regrow_sweeper.RegrowSweeper
params: null  # As in Hydra's own sweeper.
arms: null  # An experiment's methods: a name and a line of overrides each.
select: false  # A search: store each arm's best setting under results_dir/selected.
use_own_searches: false  # Take `@search.arm` from there, not from the settings that ship.
manifest: null  # Where to list each method's folders. By default, jobs.json in the sweep's folder.
