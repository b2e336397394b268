defaults: [settings, _self_]
exp_manager: {explicit_log_dir: dpo}
model:
  objective: dpo
  data: {data_path: pairs.json}
