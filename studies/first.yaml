# The study of docs/study.md, which says where the data comes from. `make study` runs it.
name: study
preset: quick
tasks: [imagenet, coco, nuscenes, text, handwriting, earth]
mixers:
  - attention
  - identity
  - pom
  - pom_hybrid
  - padre
  - {name: padre, label: padre-3, options: {degree: 3}}
  - {name: padre, label: padre-4, options: {degree: 4}}
  - plga
seeds: 3
match: params
margin: 5%

# coco and nuscenes keep their sample data: a detector learns nothing from the real data that two cores get through.
data:
  imagenet: data/eurosat-rgb
  text: data/tinyshakespeare
  handwriting: data/copiste-lines
  earth: data/sentinel2-slovenia

set:
  text.model.context: 256  # past pom_hybrid's window and plga's chunk, so that neither is a special case
  text.train.batch_size: 8

  handwriting.model.height: 32
  handwriting.model.width: 512
  handwriting.model.stem: [16, 32, 64, 64]
  handwriting.train.batch_size: 8
  handwriting.train.lr: 2e-3
  handwriting.train.steps: 1500
