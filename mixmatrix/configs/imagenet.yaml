sizes:
  tiny: {dim: 192, heads: 3, depth: 12, mlp_ratio: 4, init_std: 0.02}
  small: {dim: 384, heads: 6, depth: 12, mlp_ratio: 4, init_std: 0.02}
  base: {dim: 768, heads: 12, depth: 12, mlp_ratio: 4, init_std: 0.02}

presets:
  smoke:
    data: {sample: true}
    model: {image_size: 32, patch: 8, dim: 32, heads: 2, depth: 2, mlp_ratio: 2}
    train: {steps: 4, batch_size: 32, validations: 1, threads: 1}

  quick:
    data: {sample: true}
    model:
      <<: &present_day {local_mixing: true, rotary: true, qk_norm: true}
      image_size: 48
      patch: 4
      dim: 48
      heads: 2
      depth: 2
      mlp_ratio: 2
      init_std: 0.14
    train: {steps: 600, batch_size: 16, optimizer: muon, lr: 6e-3, validations: 2, threads: 1}

  small:
    data: {path: zh-plus/tiny-imagenet, workers: 8}
    model: {<<: *present_day, image_size: 64, patch: 8, dim: 192, heads: 3, depth: 6, drop_path: 0.1}
    augment: &deit {policy: deit, mixup: 0.8, cutmix: 1.0, smoothing: 0.1}
    train:
      epochs: 50
      batch_size: 256
      lr: 1e-3
      schedule: cosine
      final_lr: 0.01
      betas: [0.9, 0.999]
      weight_decay: 0.05
      validations: 10
      precision: mixed

  # DeiT-Tiny (arXiv 2012.12877). model.size=small or base gives the other two, whose recipe is the same.
  paper:
    data: {path: ILSVRC/imagenet-1k, workers: 16}
    model: {image_size: 224, patch: 16, dim: 192, heads: 3, depth: 12, drop_path: 0.1}
    augment: *deit
    train:
      epochs: 300
      batch_size: 1024
      micro_batch: 128  # one GPU's share in the authors' runs on eight
      repeats: 3
      lr: 1e-3
      schedule: stepped_cosine
      warmup: 0.016666666666666666  # 5 epochs
      initial_lr: 0.001
      final_lr: 0.01
      betas: [0.9, 0.999]
      weight_decay: 0.05
      clip: null
      validations: 30
      precision: mixed
