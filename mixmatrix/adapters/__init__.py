"""Put a mixer in the place of another library's attention.

swap.py finds the attention layers (search.py) and asks each layer's library for a description of it (layer_spec.py). It
then replaces the layer with a stand-in (stand_in.py). A stand-in translates each call, with its masks (masks.py) and
its image's grid (grids.py), into the `Layout` that the mixer is given.

torch_nn.py, timm.py, transformers.py and diffusers.py each serve one library. saving.py and loading.py take a swapped
model through `save_pretrained`. mmdet.py registers a DETR with MMDetection.
"""
