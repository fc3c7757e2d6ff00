# What every command shares. Hydra itself writes nothing but a sweep's multirun.yaml.
defaults:
  - override /hydra/hydra_logging: none
  - override /hydra/job_logging: none

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${oc.select:out,runs/sweeps/${now:%Y-%m-%d_%H-%M-%S.%f}}
    subdir: ${hydra.job.num}
  callbacks:
    claim:
      _target_: bitmtp.cli.sweeps.ClaimSweepFolder
  help:
    app_name: BitMTP
    footer: Choose from a group with group=option, set a value with key=value, and sweep with -m key=a,b.
