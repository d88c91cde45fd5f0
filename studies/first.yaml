# The default matrix on real data. docs/study.md says where the data comes from, and `make study` runs it.
name: study

data:
  imagenet: data/eurosat-rgb
  coco: data/coco-mini
  nuscenes: data/nuscenes-one-frame
  text: data/tinyshakespeare
  handwriting: data/copiste-lines
  earth: data/sentinel2-slovenia

# The excerpt of nuScenes is one key frame, so it is scored on what it trains on.
set:
  nuscenes.data.score_train: true
  nuscenes.data.sweeps: 1
  nuscenes.train.batch_size: 1
