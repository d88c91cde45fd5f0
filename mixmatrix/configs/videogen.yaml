sizes:
  S: {dim: 384, heads: 6, depth: 12, mlp_ratio: 3}
  B: {dim: 768, heads: 12, depth: 12, mlp_ratio: 3}
  XL: {dim: 1152, heads: 16, depth: 20, mlp_ratio: 2}

presets:
  smoke:
    data: {sample: true, frames: 2}
    model: {image_size: 8, patch: 4, dim: 32, heads: 2, depth: 2, mlp_ratio: 2}
    train: {steps: 4, batch_size: 32, validations: 1, threads: 1}
    sampling: {steps: 2, solver: euler, streamed: 2}

  quick:
    data: {sample: true, frames: 4}
    model:
      <<: &present_day {local_mixing: true, rotary: true, qk_norm: true}
      image_size: 8
      patch: 2
      dim: 64
      heads: 4
      depth: 2
      mlp_ratio: 2
    train: {steps: 640, batch_size: 8, lr: 5e-3, weight_decay: 0, threads: 1}
    sampling: {steps: 8, solver: euler, streamed: 3}

  # For UCF-101, or any folders of classes.
  small:
    data: {frames: 8, fps: 8, clips: 4, workers: 4}
    model: {<<: *present_day, image_size: 32, patch: 4, dim: 256, heads: 4, depth: 8, mlp_ratio: 3}
    train:
      steps: 30000
      batch_size: 32
      lr: 5e-4
      betas: [0.9, 0.999]
      ema: 0.999
      validations: 10
      precision: mixed
    sampling: {steps: 20, guidance: 2, streamed: 3}

  # The defaults of the authors' repository for arXiv 2411.12663, which trains on WebVid-2M.
  paper:
    data: {frames: 80, fps: 16, workers: 8}
    model:
      image_size: [128, 240]
      autoencoder: THUDM/CogVideoX-2b:vae
      text_encoder: google/flan-t5-large
      patch: 2
      patch_frames: 2
      dim: 1152
      heads: 16
      depth: 20
      mlp_ratio: 2
    train:
      steps: 300000
      batch_size: 128
      micro_batch: 4
      lr: 1e-3
      schedule: cosine
      warmup: 0.03333333333333333  # 10,000 steps
      betas: [0.9, 0.999]
      ema: 0.9999  # theirs is 0.999 at every tenth step
      validations: 30
      precision: mixed
    sampling: {steps: 125, guidance: 3}
