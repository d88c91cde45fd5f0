# Figures from a paper's own table or its authors' repository, in the units of our scores. Those known only at second
# hand, or measured with another model around the mixer, are left out.
sources:
  - &deit facebookresearch/deit
  - &padre PADRe's poster, arXiv 2407.11306
  - &dsvt Haiyang-W/DSVT
  - &tsvit michaeltrs/DeepSatModels

benchmarks:
  imagenet:
    samples: {train: 1281167, val: 50000}
    free: [model.readout, train.micro_batch, train.validations]
    models:
      - name: DeiT-Tiny
        scores:
          attention: [0.722, *deit]
          hydra: [0.683, *padre]
          efficient: [0.702, *padre]
          angular: [0.708, *padre]
          knn: [0.730, *padre]
          focused: [0.741, *padre]
          padre: [0.745, *padre]
          padre[degree=3]: [0.765, *padre]
      - name: DeiT-Small
        settings: {model.dim: 384, model.heads: 6}
        scores:
          attention: [0.799, *deit]
          sima: [0.798, *padre]
          knn: [0.801, *padre]
          padre: [0.804, *padre]
          padre[degree=3]: [0.805, *padre]
      - name: DeiT-Base
        settings: {model.dim: 768, model.heads: 12}
        scores:
          attention: [0.818, *deit]
          hydra: [0.764, *padre]
          padre: [0.814, *padre]

  coco:
    samples: {val: 5000}
    dataset: coco
    free: [train.micro_batch, train.validations]
    models:
      - name: DETR-R50
        scores:
          attention: [0.406, *padre]
          padre: [0.402, *padre]

  nuscenes:
    samples: {val: 6019}
    free: [train.validations]
    models:
      - name: DSVT-pillar
        scores:
          attention: [0.711, *dsvt]
          padre: [0.711, *padre]

  earth:
    samples: {}
    dataset: pastis
    folds: [1, 2, 3, 4, 5]
    free: [model.readout, train.micro_batch, train.validations]
    models:
      - name: TSViT
        scores:
          attention: [0.654, *tsvit]
      - name: TSViT-S
        settings: {model.dim: 64}
        scores:
          attention: [0.643, *tsvit]

  points:
    samples: {train: 1201, val: 312}
    free: [train.validations]
    models:
      - name: PTv3
        scores:
          attention: [0.776, "Pointcept/Pointcept (from 13 views of a scene; ours is from one)"]
