# An ordinary MMDetection config: the published DETR, with PoM in its encoder.
_base_ = "mmdet::detr/detr_r50_8xb2-150e_coco.py"

custom_imports = {"imports": ["mixmatrix.adapters.mmdet"]}  # list your plugin's module here too
model = {"type": "MixerDETR", "mixer": {"name": "pom", "degree": 3}}
