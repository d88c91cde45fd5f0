presets:
  smoke:
    data: {sample: true}
    model:
      backbone: small
      dim: 64
      heads: 4
      depth: 1
      decoder_depth: 2
      mlp_ratio: 2
      dropout: 0
      queries: 8
      image_size: 32
      longest_side: 64
    train: {steps: 4, batch_size: 16, validations: 1, threads: 1}

  quick:
    data: {sample: true}
    model:
      <<: &present_day {local_mixing: true, rotary: true, qk_norm: true}
      backbone: small
      dim: 48
      heads: 2
      depth: 2
      head: tokens
      decoder_depth: 2
      queries: 8
      mlp_ratio: 2
      dropout: 0
      image_size: 40
      longest_side: 96
    recipe: {class_weight: 4}
    train: {steps: 700, batch_size: 12, optimizer: muon, lr: 2.5e-3, validations: 2, threads: 1}

  # Fine-tunes the published DETR with every mixer, attention too, starting afresh in its encoder.
  small:
    data: {path: detection-datasets/coco, workers: 8}
    model:
      <<: *present_day
      pretrained: facebook/detr-resnet-50
      inherit_attention: false
      image_size: 512
      longest_side: 853
    recipe: &published {augment: true, backbone_lr: 0.1}
    train:
      steps: 7000
      batch_size: 16
      lr: 1e-4
      warmup: 0.02
      betas: [0.9, 0.999]
      weight_decay: 1e-4
      clip: 0.1
      precision: mixed

  # DETR-R50 (arXiv 2005.12872) with its schedule of 300 epochs.
  paper:
    data: {workers: 8}
    model: {backbone_weights: timm/resnet50.tv_in1k, raw_ids: true}
    recipe: *published
    train:
      epochs: 300
      batch_size: 16
      micro_batch: 4
      lr: 1e-4
      schedule: step
      warmup: 0
      final_lr: 0.1
      betas: [0.9, 0.999]
      weight_decay: 1e-4
      clip: 0.1
      validations: 30
