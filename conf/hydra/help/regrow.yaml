defaults:
  - default

app_name: regrow
template: |
  regrow: prune and regrow neural networks while they learn.

    regrow task=synthetic estimator=ideal runs=30
    regrow -m task=mnist_prune pruner=magnitude,gradient,dropout      (-m sweeps over the lists)
    regrow -m experiment=fig6_2                                       (regrow-figures --help lists them)
    regrow task=custom task.module._target_=mine.Net data=custom data._target_=mine.Data \
        trainer.max_epochs=3 pruner=magnitude schedule.every=10 schedule.sparsity=0.8

  task=             each brings its paper's settings
    synthetic         online regression on random features, which are replaced (the default)
    mnist_train       trains small networks to tell even digits from odd
    mnist_prune       prunes those networks, frozen, a weight at a time
    bcap_mnist, bcap_mnist_sigmoid, bcap_thyroid, bcap_iris     train a classifier, and merge its similar units
    pretrained        shrinks a Hugging Face model: task.model, task.calibration_file, task.test_file, pruner.share
    slow_regression, permuted_mnist, permuted_mnist_short     the loss-of-plasticity benchmarks
    multi_mnist, permuted_mnist_sparse, slow_regression_sparse     rewire single weights at a fixed budget
    synthetic_as_written, mnist_prune_as_written     the thesis's text, where its experiments differ
    custom            your own LightningModule, as in the last example

  method=           prune, replace or merge: what becomes of the pruner's choice; by default the task's or the pruner's
  pruner=           none, or
    weights and units   random, magnitude, activation, gradient, ideal, dropout, signed
    weights             mixed, net_worth
    units               contribution, adaptable, refit, activity
    merging             least_squares (the default), bcap, bcap_pairs, weight_norm
  estimator=        of correlation, for the decorrelator: none, ideal, random
  generator=        of new units: random, screened
  growth=           of new weights: none, random, gradient, correlation; DEEP-R is growth=none +baseline=deep_r
  optimizer=        of the plasticity tasks: sgd, decorrelated, adam, l2_init, shrink_perturb, clipping, upgd
                    ReDo is +baseline=redo, and selective weight reinitialisation +baseline=swr

  Common keys
    seed, runs, steps                  the seeds from `seed` on, and the examples for each
    pruner.decay, pruner.p, pruner.k   the trace's decay; the dropout pruner's share and passes
    estimator.pairs                    pairs that the random estimator tracks
    schedule.every, schedule.start     steps between events; steps before the first
    task.lr, task.l2, task.features, task.teacher_features, task.hidden
    data_dir, results_dir              by default REGROW_DATA_DIR or your cache folder; ./results
    score.metric, score.last           what the table shows, over what share of the run; also score.direction
    logger, logger.online              wandb (offline by default), csv, tensorboard, none, or a list of them
    trainer.accelerator, threads       cpu, gpu or mps; the cores that a job uses
    hydra/launcher                     joblib, slurm or ray_pool, to run a sweep in parallel
    hydra/sweeper=optuna               searches on the score

  Add `--cfg job` to any command to see all its keys.
  See also regrow-summary, regrow-figures, regrow-sync and regrow-dashboard.
