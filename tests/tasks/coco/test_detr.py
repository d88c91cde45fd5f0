"""The detector, its loss and its metric, against transformers' DETR and pycocotools."""

import json
import math

import numpy as np
import pytest
import timm
import torch
from helpers.coco import DETR, official_scores, transformers_scores, write_coco
from helpers.reference import reference
from helpers.tasks import build_task, describe, parameter_count, settings_of
from PIL import Image, ImageDraw
from transformers import DetrConfig, DetrForObjectDetection
from transformers.loss.loss_for_object_detection import ForObjectDetectionLoss

from mixmatrix import Unsupported, UsageError, list_mixers
from mixmatrix.registry.seeding import reseed
from mixmatrix.registry.slots import slots_of
from mixmatrix.tasks.coco.augment import augment
from mixmatrix.tasks.coco.batch import Detections, Sample, Truth, collate
from mixmatrix.tasks.coco.data import CocoData
from mixmatrix.tasks.coco.evaluator import CocoAP
from mixmatrix.tasks.coco.loss import set_loss
from mixmatrix.tasks.coco.task import ObjectDetection

RESNET = "timm/resnet50.tv_in1k"  # the preset's own
THREE = {"category_ids": [1, 3, 90], "category_names": ["person", "car", "toothbrush"]}
PRETRAINED = {"model.pretrained": DETR, "data.workers": 0}


def batch_of(*shapes, counts=(2, 0, 3)):
    samples = []
    for shape, count in zip(shapes, counts, strict=False):
        boxes = torch.rand(count, 4) * 0.4 + 0.2
        samples.append(Sample(torch.randn(3, *shape), boxes.numpy(), np.arange(count), None))
    return collate(samples)


@torch.no_grad()
@pytest.mark.hub
def test_with_the_published_weights_a_padded_batch_gives_transformers_outputs():
    ours = build_task("coco", settings_of("coco", "paper", overrides=PRETRAINED), THREE).model.eval()
    batch = batch_of((160, 230), (200, 130))
    theirs = DetrForObjectDetection.from_pretrained(DETR).eval()(batch.images, batch.real.long())
    logits, boxes = ours(batch.images, batch.real)
    torch.testing.assert_close(logits[-1], theirs.logits, atol=2e-3, rtol=1e-3)
    torch.testing.assert_close(boxes[-1], theirs.pred_boxes, atol=1e-4, rtol=0)


@torch.no_grad()
@pytest.mark.long
@pytest.mark.hub
def test_validation_on_real_images_gives_the_ap_of_transformers_and_pycocotools(tmp_path):
    real = reference("data/coco-mini")
    (tmp_path / "annotations").mkdir()
    for split in ("train2017", "val2017"):
        coco = json.loads((real / f"annotations/instances_{split}.json").read_bytes())
        crowded = next(found["image_id"] for found in coco["annotations"] if found["iscrowd"])
        chosen = {crowded, *(image["id"] for image in coco["images"][:2])}
        coco["images"] = [image for image in coco["images"] if image["id"] in chosen]
        coco["annotations"] = [found for found in coco["annotations"] if found["image_id"] in chosen]
        (tmp_path / f"annotations/instances_{split}.json").write_text(json.dumps({"info": {}} | coco))
        (tmp_path / split).symlink_to(real / split)

    overrides = PRETRAINED | {"train.micro_batch": 1}
    settings, info = settings_of("coco", "paper", tmp_path, overrides), describe("coco", tmp_path, overrides, "paper")
    task = build_task("coco", settings, info.facts).eval()
    for batch in CocoData(settings, info, 0).val_dataloader():
        task.evaluate(batch)
    assert task.scores() == pytest.approx(transformers_scores(tmp_path), abs=0.001)
    assert task.scores()["ap"] > 0.3


@pytest.mark.parametrize("mixer", ["attention", "padre", "pom"])
@pytest.mark.hub
def test_the_paper_recipe_takes_a_step_on_real_images(mixer):
    folder = reference("data/coco-mini")
    overrides = {"model.backbone_weights": RESNET, "train.batch_size": 2, "data.workers": 0, "model.image_size": 256}
    settings, info = settings_of("coco", "paper", folder, overrides), describe("coco", folder, overrides, "paper")
    task = build_task("coco", settings, info.facts, mixer)
    task.loss(next(iter(CocoData(settings, info, 0).train_dataloader()))).backward()
    assert all(weight.grad.isfinite().all() for weight in task.parameters() if weight.requires_grad)


@pytest.mark.hub
def test_the_paper_model_is_the_published_one():
    task = build_task("coco", settings_of("coco", "paper", overrides={"model.backbone_weights": RESNET}), THREE)
    assert (parameter_count(task), sum(weight.numel() for weight in task.parameters())) == (41_302_368, 41_524_768)
    assert task.model.classifier.out_features == 92
    assert (task.lr_scale("model.backbone.layer4.0.conv1.weight"), task.lr_scale("model.queries")) == (0.1, 1)
    images = torch.randn(1, 3, 64, 64)
    expected = timm.create_model(f"hf-hub:{RESNET}", pretrained=True).eval().forward_features(images)
    torch.testing.assert_close(task.model.backbone(images), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.hub
def test_a_pretrained_model_keeps_the_classes_it_knows_and_says_who_starts_behind():
    facts = {"category_ids": [5, 7], "category_names": ["pallet", "car"]}
    whole = build_task("coco", settings_of("coco", "paper", overrides=PRETRAINED), THREE, "pom")
    renamed = build_task("coco", settings_of("coco", "small"), facts)
    assert torch.equal(renamed.model.classifier.weight[1:], whole.model.classifier.weight[[3, 91]])
    assert all(slot.starts_behind for slot in slots_of(whole).values())
    assert not any(slot.starts_behind or slot.mixer.query.bias.any() for slot in slots_of(renamed).values())


@pytest.mark.hub
def test_weights_that_do_not_fit_are_refused():
    with pytest.raises(UsageError, match="do not fit the model's settings"):
        build_task("coco", settings_of("coco", "small", overrides={"model.queries": 50}), THREE)


def test_the_loss_is_transformers_with_its_auxiliary_terms():
    reseed(0)
    batch, logits, boxes = batch_of(*[(8, 8)] * 3), torch.randn(3, 3, 7, 5), torch.rand(3, 3, 7, 4)
    targets = [{"class_labels": c[c >= 0], "boxes": b[c >= 0]} for c, b in zip(batch.labels, batch.boxes, strict=True)]
    config = DetrConfig(num_labels=4, auxiliary_loss=True, decoder_layers=3)
    expected = ForObjectDetectionLoss(logits[-1], targets, "cpu", boxes[-1], config, logits, boxes)[0]
    torch.testing.assert_close(set_loss(logits, boxes, batch.labels, batch.boxes, 1), expected)


@pytest.mark.parametrize("mixer", list_mixers())
def test_batches_with_no_boxes_or_more_boxes_than_queries_train(mixer):
    task = build_task("coco", settings_of("coco", overrides={"model.queries": 2}), THREE, mixer)
    for counts in ((0, 0), (3, 1)):
        task.loss(batch_of((32, 48), (40, 24), counts=counts)).backward()
        assert all(weight.grad.isfinite().all() for weight in task.parameters())


def test_a_diverged_model_gives_nan_and_no_error():
    task = build_task("coco", settings_of("coco"), THREE)
    task.model.queries.data.fill_(math.nan)
    batch = batch_of((32, 32))
    assert task.loss(batch).isnan()
    with torch.no_grad():
        task.evaluate(batch._replace(truths=[Truth(0, 0, 32, 32, np.array([[1.0, 0, 0, 9, 9, 81, 0]]))]))
    assert math.isnan(task.scores()["ap"])


def test_the_decoder_takes_mixers_that_can_read_a_context():
    settings = settings_of("coco", overrides={"model.mix_decoder": True})
    task = build_task("coco", settings, THREE, "pom")
    assert len(slots_of(task)) == 5 and task.loss(batch_of((32, 48), (40, 24))).isfinite()
    with pytest.raises(Unsupported, match="cannot read a context"):
        build_task("coco", settings, THREE, "conv2former")


def test_the_metric_is_pycocotools_on_the_untouched_file(tmp_path):
    def vary(coco):  # sizes in every bin, so that an area taken from the box would show
        for found, area in zip(coco["annotations"], (150, 2000, 10_000, 150, 2000, 500), strict=True):
            found["area"] = area

    val = describe("coco", write_coco(tmp_path, edit=vary)).splits["val"]
    metric = CocoAP([1, 3, 90])
    reseed(0)
    for index in reversed(range(len(val))):
        near = torch.tensor([[2.0 + index, 3, 12 + index, 23]] * 6 + [[22, 2, 30, 20]] * 3) + torch.randn(9, 4)
        found = Detections(torch.rand(1, 9), torch.arange(9)[None] % 3, near[None] / torch.tensor([40, 30, 40, 30]))
        metric.update(found, [val[index][1]])
    expected = official_scores(
        tmp_path / "annotations/instances_val2017.json", json.loads(json.dumps(metric.results()))
    )
    assert {name: value.item() for name, value in metric.compute().items()} == pytest.approx(expected, abs=1e-9)
    assert len(expected) == 6 and 0 < expected["ap"] < 1
    assert {found["category_id"] for found in metric.results()} == {1, 3, 90}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("label", "ap"), [(1, 0.5), (0, 0.0)])
def test_a_false_detection_on_an_empty_image_counts_and_no_detections_score_zero(order, label, ap):
    metric, box = CocoAP([None, 7]), torch.tensor([[[0, 0, 0.5, 0.5]]])
    images = [(0.8, np.array([[7.0, 0, 0, 5, 5, 25, 0]])), (0.9, np.empty((0, 7)))]
    for number, (score, objects) in enumerate(images[::order]):
        metric.update(
            Detections(torch.tensor([[score]]), torch.tensor([[label]]), box), [Truth(number, 0, 10, 10, objects)]
        )
    assert metric.compute()["ap"].item() == pytest.approx(ap)


def test_boxes_follow_the_image_through_the_published_augmentation():
    image = Image.new("L", (640, 420))
    ImageDraw.Draw(image).rectangle((60, 100, 299, 259), fill=255)
    reseed(0)
    short_sides = set()
    for _ in range(60):
        changed, [box] = augment(image, np.array([[60.0, 100, 300, 260]]), 800, 1333)
        assert max(changed.size) <= 1333
        short_sides.add(min(changed.size))
        if (painted := changed.point(lambda level: 255 * (level > 127)).getbbox()) is not None:
            assert box == pytest.approx(painted, abs=2)
    assert short_sides == set(range(480, 801, 32))


def test_version_is_pinned():
    task = build_task("coco", settings_of("coco"), THREE)
    reseed(0)
    loss = task.loss(batch_of((32, 48), (40, 24))).item()
    assert (ObjectDetection.version, loss) == (2, pytest.approx(13.7788, abs=1e-3)), "results moved: raise version"
