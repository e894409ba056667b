# For regrow-figures: each experiment's overrides at scale=quick, and the minutes on one core that it adds at scale=full.
# The minutes are estimates, from the rates in docs/performance.md.
search_train: {core_minutes: 8, quick: runs=2 task.epochs=1}
search_prune: {core_minutes: 135, quick: runs=2 steps=5e5 callbacks.pruner.amount=100}
search_prune_fast: {core_minutes: 12, quick: runs=2 steps=5000 callbacks.pruner.amount=100}
search_synthetic: {core_minutes: 17, quick: runs=2 steps=5e5}
search_signed: {core_minutes: 22, quick: runs=2 steps=5e5 callbacks.pruner.amount=100}
search_signed_fast: {core_minutes: 5, quick: runs=2 steps=5000 callbacks.pruner.amount=100}
search_refit: {core_minutes: 4, quick: runs=2 steps=5e5}
search_slow_regression: {core_minutes: 5, quick: runs=2 steps=2e5}
search_permuted_mnist: {core_minutes: 45, quick: task.tasks=1}
fig4_1: {core_minutes: 57, quick: runs=3 steps=1e6 callbacks.pruner.amount=50 task.test_every=20}
fig4_1_as_written: {core_minutes: 14, quick: runs=3 steps=1e6 callbacks.pruner.amount=50 task.test_every=20}
fig4_2: {core_minutes: 80, quick: runs=3 steps=1.4e6 schedule.start=4e5 callbacks.pruner.amount=50 task.test_every=20}
fig4_3: {core_minutes: 20, quick: runs=3 steps=1e6 callbacks.pruner.amount=50 task.test_every=20}
fig4_4: {core_minutes: 215, quick: runs=3 steps=1e6 callbacks.pruner.amount=50 task.test_every=20}
fig4_5: {core_minutes: 5, quick: runs=3 steps=20_000 callbacks.pruner.amount=25}
fig6_2: {core_minutes: 6, quick: runs=4 steps=1e6}
fig6_2_tuned: {core_minutes: 7, quick: runs=4 steps=1e6}
fig6_2_as_written: {core_minutes: 7, quick: runs=4 steps=1e6}
fig6_3: {core_minutes: 4, quick: runs=4 steps=1e6}
fig6_4: {core_minutes: 15, quick: runs=4 steps=1e6}
fig6_5: {core_minutes: 8, quick: runs=4 steps=1.5e6}
bcap_table:
  core_minutes: 90
  quick: runs=2 task.epochs=1 schedule.start=1 task.hidden=[100,100] "hydra.sweeper.arms.bcap='pruner=bcap pruner.widths=[99,64]'"
bcap_threshold: {core_minutes: 1, quick: runs=3}
bcap_size: {core_minutes: 15, quick: "runs=2 task.epochs=1 schedule.start=1 task.hidden=[100,100]"}
bcap_epoch: {core_minutes: 16, quick: runs=2 task.epochs=100 task.log_every=10 schedule.start=1}
signed: {core_minutes: 90, quick: runs=3 steps=1e6 callbacks.pruner.amount=50 task.test_every=20}
signed_fast: {core_minutes: 3, quick: runs=3 steps=20_000 callbacks.pruner.amount=25}
signed_fashion: {core_minutes: 35, quick: runs=3 steps=1e6 callbacks.pruner.amount=50 task.test_every=20, optional: true}
refit_low: {core_minutes: 8, quick: runs=4 steps=1e6}
refit_high: {core_minutes: 12, quick: runs=4 steps=1e6}
refit_other: {core_minutes: 2, quick: runs=4 steps=1e6}
slow_regression: {core_minutes: 4, quick: runs=4 steps=3e5}
permuted_mnist: {core_minutes: 170, quick: runs=2 task.tasks=2 ++task.task_length=8000}
search_multi_mnist: {core_minutes: 35, quick: steps=4000 task.tasks=2 task.log_every=1000}
multi_mnist: {core_minutes: 28, quick: runs=2 steps=10_000 task.log_every=100}
multi_mnist_wiring: {core_minutes: 0, quick: runs=2 steps=10_000 task.log_every=100}
multi_mnist_published: {core_minutes: 20, quick: runs=2 steps=4000 task.log_every=500 task.tasks=4}
multi_mnist_baselines: {core_minutes: 40, quick: runs=2 steps=4000 task.log_every=500 task.tasks=4}
multi_mnist_criteria: {core_minutes: 20, quick: runs=2 steps=2000 task.log_every=500}
multi_mnist_other: {core_minutes: 8, quick: runs=2 steps=4000 task.log_every=500, optional: true}
permuted_mnist_sparse: {core_minutes: 4, quick: runs=2 task.tasks=2 ++task.task_length=8000}
search_multi_mnist_rates: {core_minutes: 20, quick: steps=4000 task.tasks=2 task.log_every=1000}
search_plasticity_methods: {core_minutes: 180, quick: task.tasks=2 task.task_length=1500}
plasticity_methods: {core_minutes: 120, quick: runs=2 task.tasks=3 task.task_length=1500}
