# The run that it began with is gone. Only its scores of the reference are left.
defaults: [settings, _self_]
exp_manager: {explicit_log_dir: dpo_without_reference}
model:
  objective: dpo
  restore_from_path: first_stage
  data: {data_path: mixed_pairs.json, num_frames: 2}
