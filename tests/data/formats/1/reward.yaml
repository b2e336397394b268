defaults: [settings, _self_]
exp_manager: {explicit_log_dir: reward}
model:
  objective: reward
  data: {data_path: pairs.json}
