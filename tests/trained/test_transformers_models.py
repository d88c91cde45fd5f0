"""An exported `text` run in transformers' own loader, in `generate` and in lm-evaluation-harness."""

import pytest
import torch
from helpers.commands import invoke
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer

import mixmatrix

PROMPTS = ["Für Elise, ", "A"]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    store = f"--store {folder}/store"
    invoke(f"run --preset smoke --tasks text,recall --mixers pom {store}")
    invoke(f"export text/pom/0 --format transformers -o {folder}/model {store}")
    assert "is for language models" in invoke(f"export recall/pom/0 --format transformers {store}", 1).stderr
    return folder / "model", mixmatrix.load("text/pom/0", store=folder / "store")


def loaded(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True, padding_side="left")
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True), tokenizer


def test_generate_continues_a_padded_batch_as_the_run_does(exported):
    folder, run = exported
    model, tokenizer = loaded(folder)
    inputs = tokenizer(PROMPTS, return_tensors="pt", padding=True)
    assert inputs.input_ids[0].tolist() == list(PROMPTS[0].encode())
    assert tokenizer.batch_decode(inputs.input_ids, skip_special_tokens=True) == PROMPTS

    written = model.generate(**inputs, max_new_tokens=6)[:, -6:].tolist()
    assert written == [run.task.model.generate(list(prompt.encode()), 6, 0) for prompt in PROMPTS]
    longer = model.config.n_positions + 2
    assert model.generate(**inputs, min_length=longer, max_length=longer, num_beams=2).shape == (2, longer)


def test_a_fine_tuned_model_is_saved_with_its_new_weights(exported, tmp_path):
    model, _ = loaded(exported[0])
    tokens = torch.tensor([list(b"some text")])
    before = model(tokens, labels=tokens)
    before.loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    model.save_pretrained(tmp_path)
    again = loaded(tmp_path)[0](tokens, labels=tokens)
    assert again.loss < before.loss and torch.equal(again.logits, model(tokens).logits)


def test_the_harness_loads_the_folder_and_gives_the_runs_likelihoods(exported):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    folder, run = exported
    harness = HFLM(str(folder), trust_remote_code=True, device="cpu")
    [(likelihood, _)] = harness.loglikelihood([Instance("loglikelihood", {}, ("to be", " or not"), 0)])
    tokens = torch.tensor([list(b"to be or not")])
    log_probabilities = run(tokens[:, :-1]).log_softmax(2).gather(2, tokens[:, 1:, None])
    assert_close(likelihood, log_probabilities[0, 4:].sum().item(), atol=1e-4, rtol=0)
    [text] = harness.generate_until([Instance("generate_until", {}, ("to be", {"max_gen_toks": 4}), 0)])
    assert text == run.tokenizer.decode(run.task.model.generate(list(b"to be"), 4, 0))
