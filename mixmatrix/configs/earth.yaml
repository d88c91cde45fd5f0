sizes:
  small: {dim: 64, heads: 4, depth: 4, spatial_depth: 4, mlp_ratio: 4, init_std: null}
  base: {dim: 128, heads: 4, depth: 4, spatial_depth: 4, mlp_ratio: 4, init_std: null}

presets:
  smoke:
    data: {sample: true}
    model: {window: 16, patch: 4, dim: 16, heads: 2, depth: 1, mlp_ratio: 2}
    train: {steps: 4, batch_size: 16, validations: 1, threads: 1}

  quick:
    data: {sample: true}
    model:
      <<: &present_day {local_mixing: true, rotary: true, qk_norm: true}
      window: 4
      patch: 2
      dim: 32
      heads: 2
      depth: 2
      spatial_depth: 0
      mlp_ratio: 2
      init_std: 0.1
    augment: {policy: overhead}
    train: {steps: 400, batch_size: 12, optimizer: muon, lr: 3e-3, validations: 2, threads: 1}

  # TSViT-S with the present-day block, on a tenth of the published schedule, with every pixel scored.
  small:
    data: {workers: 8}
    model: {<<: *present_day, window: 24, patch: 2, dim: 64, heads: 4, depth: 4}
    augment: {policy: overhead}
    train:
      epochs: 10
      batch_size: 16
      lr: 1e-3
      schedule: cosine
      final_lr: 0.005
      betas: [0.9, 0.999]
      validations: 5
      precision: mixed

  # TSViT (arXiv 2301.04944). model.size=small gives TSViT-S, whose recipe is the same.
  paper:
    data: {protocol: published, workers: 8}
    model: {window: 24, patch: 2, max_dates: 60, dim: 128, heads: 4, depth: 4}
    train:
      epochs: 100
      batch_size: 16
      lr: 1e-3
      schedule: cosine
      warmup: 0.1
      initial_lr: 1e-5
      final_lr: 0.005
      betas: [0.9, 0.999]
      weight_decay: 0
      clip: null
      validations: 20
