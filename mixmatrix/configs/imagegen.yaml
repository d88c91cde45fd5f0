sizes:
  S: {dim: 384, heads: 6, depth: 12, mlp_ratio: 4}
  B: {dim: 768, heads: 12, depth: 12, mlp_ratio: 4}
  L: {dim: 1024, heads: 16, depth: 24, mlp_ratio: 4}
  XL: {dim: 1152, heads: 16, depth: 28, mlp_ratio: 4}

presets:
  smoke:
    data: {sample: true, mirror: false}
    model: {image_size: 8, patch: 2, dim: 32, heads: 2, depth: 2, mlp_ratio: 2}
    train: {steps: 4, batch_size: 32, validations: 1, threads: 1}
    sampling: {steps: 2, solver: euler}
    score: {features: pixels, samples: 64}

  quick:
    data: {sample: true, mirror: false}
    model:
      <<: &present_day {local_mixing: true, rotary: true, qk_norm: true}
      image_size: 12
      patch: 3
      dim: 64
      heads: 4
      depth: 2
      mlp_ratio: 2
    train: {steps: 1200, batch_size: 24, lr: 1e-2, weight_decay: 0, validations: 1, threads: 1}
    sampling: {steps: 10, solver: euler, guidance: 2}
    score: {features: pixels, samples: 500}

  small:
    data: {path: uoft-cs/cifar10, workers: 4}
    model: {<<: *present_day, image_size: 32, patch: 2, dim: 256, heads: 4, depth: 8}
    train:
      steps: 30000
      batch_size: 128
      lr: 5e-4
      betas: [0.9, 0.999]
      weight_decay: 0
      ema: 0.999
      validations: 3
      precision: mixed
    sampling: {steps: 25}
    score: {samples: 10000}

  # DiT-XL/2 at 400k steps, without guidance (arXiv 2212.09748). train.objective=flow gives SiT (arXiv 2401.08740).
  paper:
    data: {path: ILSVRC/imagenet-1k, workers: 8}
    model: {image_size: 256, patch: 2, dim: 1152, heads: 16, depth: 28, autoencoder: stabilityai/sd-vae-ft-ema}
    train:
      objective: diffusion
      steps: 400000
      batch_size: 256
      micro_batch: 32  # one GPU's share in the authors' runs on eight
      lr: 1e-4
      schedule: constant
      warmup: 0
      betas: [0.9, 0.999]
      weight_decay: 0
      clip: null
      ema: 0.9999
      validations: 1
    sampling: {steps: 250}
    score: {samples: 50000}
