"""Mixers in timm's ViTs, and in transformers' ViT and DETR."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from timm.models.deit import VisionTransformerDistilled
from timm.models.vision_transformer import Block, ParallelScalingBlock, ResPostBlock, VisionTransformer
from torch import nn
from torch.testing import assert_close
from transformers import (
    DetrConfig,
    DetrForObjectDetection,
    ResNetConfig,
    ViTConfig,
    ViTForImageClassification,
    ViTModel,
)

from mixmatrix import Unsupported, UsageError, swap
from mixmatrix.registry.builtin import MIXERS

IMAGES = torch.randn(2, 3, 8, 12, generator=torch.Generator().manual_seed(0))


def timm_vit(kind=VisionTransformer, **settings):
    return kind(img_size=(8, 12), patch_size=4, embed_dim=16, depth=2, num_heads=2, num_classes=5, **settings).eval()


def vit_config(**settings):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    return ViTConfig(image_size=8, patch_size=4, **sizes, **settings)


def detr(**settings):
    backbone = ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic", out_features=["stage1"])
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()}
    return DetrForObjectDetection(DetrConfig(backbone_config=backbone, d_model=16, num_queries=5, **sizes, **settings))


def padded_batch():
    real = torch.ones(2, 12, 20, dtype=torch.long)
    real[1, 8:], real[1, :, 12:] = 0, 0
    return {"pixel_values": torch.randn(2, 3, 12, 20), "pixel_mask": real}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"reg_tokens": 2, "init_values": 0.5},
        {"qkv_bias": False, "proj_bias": False},
        {"class_token": False, "global_pool": "map"},
        {"block_fn": ResPostBlock},
        {"kind": VisionTransformerDistilled},
    ],
)
def test_a_timm_vit_is_unchanged_by_attention(settings, shaken, swapped):
    stock = shaken(timm_vit(**settings))
    assert_close(swapped(stock, "attention")(IMAGES), stock(IMAGES))


def test_another_threads_image_does_not_change_the_grid(shaken, swapped):
    model = shaken(swapped(timm_vit(global_pool="avg", dynamic_img_size=True), "padre"))
    alone = model(IMAGES)

    def embed_a_turned_image_meanwhile(block, inputs):
        with ThreadPoolExecutor(1) as other_thread:
            other_thread.submit(model.patch_embed, IMAGES.mT).result()

    model.blocks[0].register_forward_pre_hook(embed_a_turned_image_meanwhile)
    assert_close(model(IMAGES), alone)


@pytest.mark.parametrize("mixer", ["attention", "knn"])
def test_timm_masks_are_honoured(mixer, shaken, swapped):
    stock = shaken(timm_vit())
    padding, scattered = (torch.arange(7) < torch.tensor([[7], [4]]))[:, None, None], torch.rand(7, 7) < 0.7
    for call in ({"attn_mask": padding}, {"attn_mask": scattered.float().log()}, {"is_causal": True}):
        assert_close(swapped(stock, mixer)(IMAGES, **call), stock(IMAGES, **call))


@pytest.mark.parametrize("name", MIXERS)
def test_every_mixer_trains_in_a_timm_vit(name):
    model = timm_vit(global_pool="avg", reg_tokens=1).train()
    swap(model, name, adapt=True)
    model(IMAGES).square().sum().backward()
    gradients = [weight.grad for weight in model.blocks[0].attn.parameters() if weight.grad is not None]
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert name == "identity" or any(gradient.any() for gradient in gradients)


def test_each_image_brings_its_grid(calls, swapped):
    model = swapped(timm_vit(dynamic_img_size=True, dynamic_img_pad=True, reg_tokens=2), "witness")
    for size, grid in {(8, 12): (2, 3), (12, 8): (3, 2), (17, 4): (5, 1)}.items():
        model(torch.randn(1, 3, *size))
        assert [(layout.grid, layout.prefix) for _, layout in calls[-2:]] == [(grid, 3)] * 2
    model.set_input_size((8, 8), (2, 2))
    model.forward_intermediates(torch.randn(1, 3, 8, 8))
    assert calls[-1][1].grid == (4, 4)
    with pytest.raises(Unsupported, match="needs a grid"):
        model.blocks(torch.randn(1, 9, 16))


def test_a_copy_watches_its_own_images(shaken, swapped):
    model = shaken(swapped(timm_vit(dynamic_img_size=True, global_pool="avg"), "padre"))
    model(IMAGES)
    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    outputs = [twin(IMAGES.mT) for twin in twins]
    assert_close(outputs, [model(IMAGES.mT)] * 2)


def test_checkpointing_replays_each_crop_on_its_own_grid(shaken, swapped):
    model = shaken(swapped(timm_vit(dynamic_img_size=True, global_pool="avg"), "padre")).train()

    def gradient(*crops):
        return torch.autograd.grad(sum(model(crop).sum() for crop in crops), model.pos_embed)

    expected = gradient(IMAGES, IMAGES[..., :8])
    model.set_grad_checkpointing()
    assert_close(gradient(IMAGES, IMAGES[..., :8]), expected)
    gradient(IMAGES.mT)
    with pytest.raises(Unsupported, match="cannot be told apart"):
        gradient(IMAGES, IMAGES.mT)


@pytest.mark.parametrize("mixer", ["padre", "conv2former", "identity"])
def test_a_class_token_that_nothing_writes_is_refused(mixer, refused):
    refused(Unsupported, 'class token.*global_pool="avg"', timm_vit(), mixer)
    refused(Unsupported, "class token", timm_vit(VisionTransformerDistilled), mixer)
    refused(Unsupported, "class token", ViTForImageClassification(vit_config()), mixer)
    refused(Unsupported, "add_pooling_layer=False", ViTModel(vit_config()), mixer)
    with pytest.warns(UserWarning, match="class token"):
        swap(ViTModel(vit_config(), add_pooling_layer=False), mixer)

    model = timm_vit()
    swap(model, mixer, layers=0)
    assert not torch.allclose(*model(IMAGES))
    refused(Unsupported, "class token", model, mixer, layers=1)


def test_timm_variants(refused, swapped):
    refused(Unsupported, "norm before", timm_vit(scale_attn_norm=True), "attention")
    refused(Unsupported, "found no attention", timm_vit(block_fn=ParallelScalingBlock), "pom")
    hooked = timm_vit()
    hooked.blocks[1].attn.qkv.register_forward_hook(lambda layer, inputs, output: 2 * output)
    refused(Unsupported, "a hook on qkv", hooked, "attention")
    refused(UsageError, "grid is read from this model", timm_vit(), "pom", grid=(2, 3))
    with pytest.warns(UserWarning, match="starts untrained"):
        swap(timm_vit(scale_attn_norm=True), "window")
    assert not torch.allclose(*swapped(timm_vit(qk_norm=True), "hydra")(IMAGES))


def test_patch_dropout_suits_only_a_mixer_that_ignores_order(refused, shaken, swapped):
    stock = shaken(timm_vit(patch_drop_rate=0.5, global_pool="avg")).train()
    for mixer in ("padre", "vim"):
        refused(Unsupported, "patch dropout", stock, mixer)
    outputs = []
    for model in (stock, swapped(stock, "attention")):
        torch.manual_seed(1)
        outputs.append(model(IMAGES))
    assert_close(*outputs)
    assert swapped(stock, "pom")(IMAGES).isfinite().all()


def test_timm_blocks_in_a_model_of_ones_own(calls):
    model = nn.Sequential(Block(16, 2))
    swap(model, "witness", grid=(2, 3))
    model(torch.randn(1, 6, 16))
    assert calls[-1][1].grid == (2, 3)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("mixer", ["attention", "knn"])
def test_a_transformers_vit_is_unchanged(implementation, mixer, shaken, swapped):
    config = vit_config(attn_implementation=implementation, qkv_bias=implementation == "sdpa")
    stock = shaken(ViTForImageClassification(config)).eval()
    model, keep = swapped(stock, mixer), torch.arange(5) < torch.tensor([[5], [3]])
    assert_close(*(one(IMAGES[..., :8], attention_mask=keep).logits for one in (model, stock)))
    call = {"pixel_values": torch.randn(2, 3, 16, 8), "interpolate_pos_encoding": True, "output_hidden_states": True}
    assert_close(model(**call).hidden_states, stock(**call).hidden_states)
    with pytest.raises(Unsupported, match="output_attentions"):
        model(IMAGES[..., :8], output_attentions=True)


def test_a_transformers_vit_passes_its_grid(calls, swapped):
    swapped(ViTModel(vit_config()), "witness")(torch.randn(1, 3, 16, 8), interpolate_pos_encoding=True)
    assert (calls[-1][1].grid, calls[-1][1].prefix) == ((4, 2), 1)


def test_transformers_layers_that_attention_cannot_reproduce(refused):
    model = ViTModel(vit_config())
    refused(Unsupported, "ViTModel around it", model.layers, "pom")
    model.layers[1].attention.v_proj = nn.Sequential(model.layers[1].attention.v_proj, nn.Tanh())
    refused(Unsupported, "v_proj that was wrapped", model, "attention")
    refused(Unsupported, "do not add up", ViTModel(vit_config(head_dim=4)), "attention")
    refused(Unsupported, "flex_attention", ViTModel(vit_config(attn_implementation="flex_attention")), "pom")


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_a_detr_is_unchanged_on_a_padded_batch(implementation, shaken, swapped):
    stock, batch = shaken(detr(attn_implementation={"": implementation}), 0.3).eval(), padded_batch()
    assert stock.config._attn_implementation == implementation
    expected, attention, knn = (model(**batch) for model in (stock, swapped(stock, "attention"), swapped(stock, "knn")))
    assert_close(dict(attention), dict(expected), atol=1e-4, rtol=1e-4)
    assert_close((knn.logits, knn.pred_boxes), (expected.logits, expected.pred_boxes), atol=1e-4, rtol=1e-4)


def test_a_detr_passes_grid_padding_and_positions(calls, swapped):
    swapped(detr(), "witness", layers=0)(**padded_batch())
    (_, in_encoder), (_, among_queries), (site, to_image) = calls
    box = torch.tensor([[1, 1, 1, 0, 0], [1, 1, 1, 0, 0], [0, 0, 0, 0, 0]]).bool().flatten()
    assert in_encoder.grid == (3, 5) and torch.equal(in_encoder.keep[1], box) and in_encoder.pos.shape == (2, 15, 16)
    assert among_queries.keep is None and among_queries.pos.shape == (2, 5, 16)
    assert site.cross and torch.equal(to_image.context_keep[1], box) and to_image.context_pos is in_encoder.pos


def test_a_detr_adapts_a_mixer_only_if_asked(refused):
    model = detr()
    refused(Unsupported, "adapt=True", model, "pom")
    refused(Unsupported, "encoder_attn: vim cannot read a context", model, "vim", adapt=True)
    refused(Unsupported, "needs the grid", model.model.encoder, "padre", adapt=True)
    assert len(swap(model, "padre", layers="model.encoder", adapt=True)) == 2
    assert len(swap(model, "pom", adapt=True)) == 4
    labels = [{"class_labels": torch.tensor([1]), "boxes": torch.tensor([[0.5, 0.5, 0.2, 0.2]])}] * 2
    model(**padded_batch(), labels=labels).loss.backward()
    for layer in (model.model.encoder.layers[0].self_attn, model.model.decoder.layers[1].encoder_attn):
        assert any(weight.grad.any() for weight in layer.parameters())
