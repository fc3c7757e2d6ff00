# Settings that all commands share. Hydra's own output is turned off, except for a sweep's multirun.yaml.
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
    jobs:
      _target_: bitmtp.cli.arguments.RequireJobs
    claim:
      _target_: bitmtp.cli.sweeps.ClaimSweepFolder
  help:
    template: |
      ${hydra.help.header}
      Choose with group=choice, set with key=value or group.key=value, and sweep with -m key=a,b.

      ${help:}
