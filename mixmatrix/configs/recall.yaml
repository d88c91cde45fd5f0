presets:
  smoke:
    data: {sample: true, vocabulary: 64, length: 16, train_size: 1000, test_size: 64}
    model: {dim: 32, heads: 1, depth: 2}
    train: {steps: 4, batch_size: 32, validations: 1, threads: 1}

  quick:
    data: {sample: true, vocabulary: 64, length: 24, test_size: 1000}
    model:
      <<: &present_day {local_mixing: true, rotary: true, qk_norm: true}
      dim: 64
      heads: 1
      depth: 2
      init_std: 0.07
    train: {steps: 1000, batch_size: 32, optimizer: muon, lr: 3e-3, threads: 1}

  small:
    data: {vocabulary: 8192, length: 64, items: 4, workers: 8}
    model: {<<: *present_day, dim: 64, heads: 1, depth: 2, dropout: 0.1}
    train: &recipe
      epochs: 64
      batch_size: 512
      lr: 2.2e-3
      schedule: cosine
      warmup: 0
      betas: [0.9, 0.999]
      weight_decay: 0.1
      clip: null
      validations: 16

  # The hardest of Zoology's three settings (arXiv 2312.04927), which tunes the rate: see docs/recall.md.
  paper:
    data: {vocabulary: 8192, length: 256, items: 16, workers: 8}
    model: {dim: 64, heads: 1, depth: 2, dropout: 0.1}
    train: {<<: *recipe, batch_size: 256}
