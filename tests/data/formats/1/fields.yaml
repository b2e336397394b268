defaults: [settings, _self_]
exp_manager: {explicit_log_dir: fields}
model:
  data: {data_path: fields.jsonl}
  mm_cfg:
    llm: {freeze: true}
