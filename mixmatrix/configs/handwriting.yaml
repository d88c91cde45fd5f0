presets:
  smoke:
    data: {sample: true}
    model: {height: 16, width: 256, stem: [8, 16], dim: 32, heads: 2, depth: 2, mlp_ratio: 2}
    train: {steps: 4, batch_size: 32, validations: 1, threads: 1}

  quick:
    data: {sample: true}
    model:
      <<: &present_day {local_mixing: true, rotary: true, qk_norm: true}
      height: 16
      width: 384
      stem: [8, 16]
      dim: 48
      heads: 2
      depth: 2
      mlp_ratio: 2
      init_std: 0.07
    train: {steps: 600, batch_size: 8, lr: 6e-3, validations: 2, threads: 1}

  small:
    data: {path: Teklia/IAM-line, workers: 8}
    model: {<<: *present_day, height: 64, width: 1024, stem: resnet, dim: 256, heads: 4, depth: 4, init_std: 0.04}
    augment: &published {warp: 8, stroke: 2, jitter: 0.4, mask: 0.4, span: 8}
    train:
      steps: 10000
      batch_size: 32
      lr: 1e-3
      schedule: cosine
      betas: [0.9, 0.99]
      weight_decay: 0.1
      ema: 0.999
      keep_best: true
      validations: 10
      precision: mixed

  # HTR-VT (arXiv 2409.08573) on IAM. The recipe for LAM is the same.
  paper:
    data: {path: Teklia/IAM-line, workers: 8}
    model:
      height: 64
      width: 512
      padding: white
      stem: resnet
      positions: published
      dim: 768
      heads: 6
      depth: 4
      init_std: 0.025  # near the authors' Xavier initialisation
    augment: *published
    train:
      steps: 100000
      batch_size: 128
      lr: 1e-3
      schedule: cosine
      warmup: 0.01
      final_lr: 1e-4
      betas: [0.9, 0.99]
      weight_decay: 0.5
      decay_all: true
      clip: null
      sam: 0.05
      ema: 0.9999
      keep_best: true
      validations: 100
