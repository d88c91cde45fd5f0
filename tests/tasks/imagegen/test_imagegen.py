"""The score and what it is of, and latents."""

import numpy as np
import pytest
import scipy.linalg
import torch
from helpers.generation import saved_autoencoder, stirred
from helpers.reference import reference
from helpers.tasks import describe, settings_of
from PIL import Image

import mixmatrix
from mixmatrix import UsageError
from mixmatrix.matrix.plan.columns import make_task_config
from mixmatrix.matrix.store.connection import Store
from mixmatrix.tasks.common.denoising.samples import from_bytes
from mixmatrix.tasks.data import without_the_scored_split
from mixmatrix.tasks.imagegen.features import feature_network, features_of
from mixmatrix.tasks.imagegen.frechet import fit_gaussian, frechet_distance
from mixmatrix.tasks.imagegen.reference import load_reference
from mixmatrix.tasks.imagegen.settings import ScoreSettings
from mixmatrix.tasks.imagegen.task import ImageGeneration


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for number in range(20):
        (root / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(
            root / "ab"[number % 2] / f"{number}.png"
        )
    return root


def test_the_distance_is_its_definition():
    torch.manual_seed(0)
    real, fake = torch.randn(300, 6) @ torch.randn(6, 6) + 5, torch.randn(200, 6) @ torch.randn(6, 6) + 4
    a, b = np.cov(real.T), np.cov(fake.T)
    expected = (real.mean(0) - fake.mean(0)).square().sum() + np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b).real)
    assert frechet_distance(fit_gaussian(real.split(70)), fake) == pytest.approx(expected.item(), rel=1e-5)
    assert frechet_distance(fit_gaussian([real]), real) == pytest.approx(0, abs=1e-6)


def test_only_inceptions_distance_is_called_fid():
    names = [ScoreSettings(features=name).metric for name in ("inception", "pixels", "inception_v3.tv_in1k")]
    assert names == ["fid", "fd_pixels", "fd_inception_v3_tv_in1k"]


def test_inception_is_torch_fidelitys_network_with_its_resizing(monkeypatch):
    """With random weights in the place of those that it would download."""
    from torch_fidelity import feature_extractor_inceptionv3 as source

    with monkeypatch.context() as patch:
        patch.setattr(source, "load_state_dict_from_url", lambda *_, **__: {})
        patch.setattr(source.FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
        ours, theirs = (
            feature_network("inception", torch.device("cpu")),
            source.FeatureExtractorInceptionV3("x", ["2048"]),
        )
    theirs.load_state_dict(ours.state_dict())
    images = torch.randint(256, (1, 3, 32, 32), dtype=torch.uint8)
    found = features_of(images, "inception")
    feature_network.cache_clear()
    assert found.shape == (1, 2048) and torch.equal(found, theirs.eval()(images)[0])


def test_the_reference_is_of_the_set_that_is_named(folders, tmp_path):
    for name, split, count in (("train", "train", 15), ("held_out", "val", 5)):
        info = describe("imagegen", folders, {"score.reference": name, "score.samples": 5})
        pixels = np.stack([info.splits[split][index][0].ravel() / 255 for index in range(count)])
        found = load_reference(info.facts["reference"], 192)
        np.testing.assert_allclose(found.mu, pixels.mean(0), atol=1e-6)
        np.testing.assert_allclose(found.sigma, np.cov(pixels.T), atol=1e-6)
        assert f"fd_pixels is between 5 generated images and the {count} " in info.notes[-1]
        assert without_the_scored_split(info, ImageGeneration.Data).facts["reference_images"] == 15


def test_scores_on_other_terms_have_other_identities(folders, tmp_path):
    file = tmp_path / "statistics.npz"

    def identity(**score):
        (scratch := tmp_path / str(len(list(tmp_path.iterdir())))).mkdir()
        settings = settings_of("imagegen", path=folders, overrides={f"score.{key}": score[key] for key in score})
        return make_task_config("imagegen", "smoke", settings, scratch).identity

    found = [identity(), identity(samples=65), identity(reference="held_out")]
    for mean in (0, 1):
        np.savez(file, mu=np.full(192, mean), sigma=np.eye(192), arr_0=np.zeros(3))
        found.append(identity(reference=str(file)))
    assert len(set(found)) == 5 and identity() == found[0]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"mu": np.zeros(2048), "sigma": np.eye(4)}, "gives 192 features"),
        ({"arr_0": np.zeros(3)}, "an .npz file with mu and sigma"),
        ({"mu": np.full(192, np.nan), "sigma": np.eye(192)}, "not finite"),
        ({"mu": np.zeros(192), "sigma": -np.eye(192)}, "is no covariance"),
        (None, "an .npz file with mu and sigma"),
    ],
)
def test_a_file_of_other_statistics_is_refused(folders, tmp_path, contents, message):
    np.savez(tmp_path / "s.npz", **contents) if contents else (tmp_path / "s.npz").write_text("mu, sigma")
    with pytest.raises(UsageError, match=message):
        describe("imagegen", folders, {"score.reference": str(tmp_path / "s.npz")})


def test_a_sample_that_is_not_finite_gets_no_score(folders):
    info = describe("imagegen", folders)
    task = stirred("imagegen", {}, info.facts)
    batch = task.Data(task.settings, info, 0).preview_batch()
    task.evaluate(batch)
    assert task.scores()["fd_pixels"] > 0
    task.settings = settings_of("imagegen", overrides={"sampling.guidance": 1e38})
    task.evaluate(batch)
    assert np.isnan(task.scores()["fd_pixels"]) and np.isfinite(task.scores()["flow_error"])


@torch.no_grad()
def test_cached_latents_are_the_autoencoders_and_follow_its_weights(folders, tmp_path):
    network, overrides = saved_autoencoder(tmp_path), {"model.autoencoder": str(tmp_path), "data.mirror": True}
    info, pixels = describe("imagegen", folders, overrides), describe("imagegen", folders).splits["train"][3][0]
    expected = network.encode(torch.stack([from_bytes(pixels), from_bytes(pixels).flip(2)])).latent_dist
    mean, spread = torch.from_numpy(info.splits["train"][3][0][:, :, 0]).float().unbind(1)
    torch.testing.assert_close((mean / 0.5 + 0.1, spread / 0.5), (expected.mean, expected.std), atol=3e-3, rtol=3e-3)
    task = ImageGeneration(settings_of("imagegen", overrides=overrides), info.facts)
    torch.testing.assert_close(
        task.pixels(mean[:, None])[:, 0], network.decode(expected.mean).sample, atol=0.02, rtol=0
    )

    saved_autoencoder(tmp_path, seed=1)
    assert describe("imagegen", folders, overrides).fingerprint != info.fingerprint


def test_a_run_in_latents_with_diffusion_guidance_and_an_average(folders, tmp_path):
    saved_autoencoder(tmp_path / "vae")
    settings = {"model.autoencoder": str(tmp_path / "vae"), "train.objective": "diffusion", "train.ema": 0.9}
    flags = {"tasks": "imagegen", "mixers": "pom", "preset": "smoke", "store": tmp_path / "runs", "debug": True}
    [cell] = mixmatrix.run(
        **flags, data={"imagegen": str(folders)}, set=settings | {"sampling.guidance": 2}
    ).itertuples()
    store = Store(tmp_path / "runs")
    run = store.client.get_run(cell.run_id).data
    assert (cell.status, cell.metric, run.params["score.features"]) == ("finished", "fd_pixels", "pixels")
    assert (run.metrics["val/generated_images"], run.metrics["val/reference_images"]) == (64, 15)
    assert run.metrics["cost/macs"] < 2 * 4 * cell.parameters  # one pass over four tokens, and not the sampling
    assert Image.open(store.artifact_folder(cell.run_id) / "predictions.png").height > 500


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.patch": 3}, "must divide model.image_size"),
        ({"score.features": "none_such"}, "takes pixels, or inception"),
    ],
)
def test_bad_settings(folders, overrides, message):
    with pytest.raises(UsageError, match=message):
        describe("imagegen", folders, overrides)


@pytest.mark.hub
@pytest.mark.long
def test_photographs_come_back_from_the_latents_of_the_published_autoencoder(tmp_path):
    folder = reference("data/imagenet-sample")
    in_pixels = {"model.image_size": 64, "model.patch": 2, "score.samples": 4}
    in_latents = in_pixels | {"model.autoencoder": "stabilityai/sd-vae-ft-ema"}
    info = describe("imagegen", folder, in_latents)
    latents = torch.stack([torch.from_numpy(info.splits["train"][row][0][0, 0]).float() for row in range(8)])
    photographs = describe("imagegen", folder, in_pixels).splits["train"]
    pixels = torch.stack([from_bytes(photographs[row][0]) for row in range(8)])
    decoded = ImageGeneration(settings_of("imagegen", overrides=in_latents), info.facts).pixels(latents)[:, 0]
    psnr = 10 * torch.log10(4 / (decoded - pixels).square().mean())
    assert psnr > 18 and 0.6 < latents.std() < 1.4  # the scaling factor is meant to give latents a spread of 1

    flags = {"tasks": "imagegen", "mixers": "pom", "preset": "smoke", "store": tmp_path, "debug": True}
    [cell] = mixmatrix.run(**flags, data={"imagegen": folder}, set=in_latents).itertuples()
    assert cell.status == "finished" and not any("failed" in note for note in cell.notes)
