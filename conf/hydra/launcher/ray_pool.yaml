# One core a job, without Ray's dashboard. Set hydra.launcher.ray.init.address=auto to join a cluster.
defaults:
  - ray

ray:
  init:
    include_dashboard: false
  remote:
    num_cpus: 1
