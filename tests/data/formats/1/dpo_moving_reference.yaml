defaults: [settings, _self_]
exp_manager: {explicit_log_dir: dpo_moving_reference}
model:
  objective: dpo
  dpo: {loss_type: bco_pair, sync_ref_model: true, ref_model_sync_steps: 1}
  data: {data_path: pairs.json}
