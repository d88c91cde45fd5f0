presets:
  smoke:
    data: &streets {sample: true, sweeps: 2}
    model: {extent: 16, pillar: 1, dim: 16, heads: 2, depth: 2, window: 16, set_size: 24, queries: 16}
    augment: {policy: published, paste: 0.5, balance: true}
    train: {steps: 4, batch_size: 16, validations: 1, threads: 1}

  quick:
    data: *streets
    model:
      <<: &present_day {local_mixing: true, rotary: true, qk_norm: true}
      extent: 16
      pillar: 1
      dim: 48
      heads: 2
      depth: 2
      window: 32
      set_size: 128
      head: pillars
      queries: 40
    augment: {policy: mirror}
    train: {steps: 600, batch_size: 8, optimizer: muon, lr: 6e-3, validations: 2, threads: 1}

  # The published model at half its width, depth and resolution, for nuScenes mini.
  small:
    data: {workers: 8}
    model: {<<: *present_day, pillar: 0.6, dim: 64, heads: 4, depth: 4, window: 15, set_size: 48}
    augment: &published {policy: published, paste: 0.8, balance: true}
    train:
      <<: &one_cycle
        lr: 5e-3
        schedule: one_cycle
        warmup: 0.4
        initial_lr: 0.1
        final_lr: 1e-5
        betas: [0.95, 0.99]
        low_beta: 0.85
        weight_decay: 0.05
        decay_all: true
        clip: 35
      steps: 6000
      batch_size: 4

  # DSVT-pillar (arXiv 2301.06051).
  paper:
    data: {workers: 8}
    model: {positions: published}
    augment: *published
    train:
      <<: *one_cycle
      epochs: 20
      batch_size: 32
      micro_batch: 4  # one GPU's share, of eight
      validations: 20
