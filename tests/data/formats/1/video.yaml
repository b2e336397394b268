defaults: [settings, _self_]
exp_manager: {explicit_log_dir: video}
model:
  data: {data_path: clips.json, num_frames: 2}
