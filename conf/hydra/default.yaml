# samestep makes the run folder and the log itself, once the input has been checked.
run:
  dir: .
sweep:
  dir: ${run_dir}
output_subdir: null
callbacks:
  samestep: { _target_: samestep.hydra_hooks.Hooks }
job_logging:
  root: { level: WARNING } # of the libraries
