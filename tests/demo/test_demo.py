import os
import re
import subprocess
import sys
from statistics import mean

import psutil
import pytest
import tokenizers
import torch
import transformers

from crosscard.cards import Card, Inventory
from crosscard.demo import policy
from crosscard.demo.sampler import Sampler
from crosscard.demo.show import places
from crosscard.demo.trainer import Trainer
from crosscard.errors import ChecksumError, PeerLostError, UsageError


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    words = ["?", *"abcdefghij0123456789"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(words),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return str(folder)


def demo(*arguments):
    """The demo's output, and the words of each step's row."""
    command = [sys.executable, "-m", "crosscard", "demo", *arguments]
    env = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1"}
    result = subprocess.run(command, capture_output=True, text=True, env=env, timeout=900)
    assert result.returncode == 0, result.stderr
    return result.stdout, [line.split() for line in result.stdout.splitlines() if re.match(r" +[1-9]\d* ", line)]


@pytest.mark.slow
def test_weights_move_and_stay_equal_in_two_processes(tiny_model):
    output, rows = demo("--model", tiny_model, "--steps", "3")
    assert [row[0] for row in rows] == ["1", "2", "3"]
    assert all(0 < float(row[3].rstrip("%")) < 100 for row in rows)
    assert len(set(re.findall(r"ms  ([0-9a-f]{8})\b", output))) == 4
    assert re.search(r"Stages: +\w+ \d+ ms", output)
    assert "after each of 4 syncs" in output
    trainer, sampler = map(int, re.findall(r"process (\d+)", output))
    assert trainer != sampler
    assert not psutil.pid_exists(sampler)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.wide
def test_real_model_learns():
    _, rows = demo()
    rewards = [float(row[1]) for row in rows]
    assert mean(rewards[-3:]) > 1.5 * mean(rewards[:3])


def test_a_step_favours_the_rewarded_answer(tiny_model):
    model, _ = policy.load(tiny_model, torch.float32, "cpu")

    def preference():
        logits = model(torch.tensor([[1]])).logits[0, -1]
        return (logits[5] - logits[6]).item()

    before = preference()
    policy.learn(model, torch.optim.SGD(model.parameters(), lr=0.01), [1], [[5], [6]], [1.0, 0.0])
    assert preference() > before


def test_check_sees_one_changed_value(tiny_model):
    class LocalSampler:
        model, _ = policy.load(tiny_model, policy.SAMPLER_DTYPE, "cpu")

        def start(self, method):
            pass

        def result(self):
            return policy.fingerprint(self.model)

    trainer = Trainer(tiny_model, "cpu", None, LocalSampler())
    trainer.check()
    LocalSampler.model.model.norm.weight.data.view(torch.int16)[3] ^= 1
    with pytest.raises(ChecksumError, match="differ"):
        trainer.check()


def test_dead_sampler_is_reported():
    sampler = Sampler(dict(os.environ))
    psutil.Process(sampler.pid).kill()
    with pytest.raises(PeerLostError, match="status -9"):
        sampler.call("fingerprint")
    sampler.close()


def test_folder_without_a_model(tmp_path):
    with pytest.raises(UsageError, match="--model"):
        policy.load(str(tmp_path), torch.float32, "cpu")


def test_missing_extra_is_named():
    script = "import sys; sys.modules['transformers'] = None; from crosscard.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", script, "demo"], capture_output=True, text=True, timeout=60)
    assert result.returncode == 2
    assert "needs transformers" in result.stderr
    assert "crosscard[demo]" in result.stderr


@pytest.mark.parametrize(("count", "masks"), [(1, ["0", "0"]), (2, ["0", "1"]), (3, ["0", "1"])])
def test_each_process_is_masked_to_a_card(count, masks):
    cards = tuple(Card(i, "B580", f"u{i}", index=i, mask_entry=str(i)) for i in range(count))
    assert [place.env["ZE_AFFINITY_MASK"] for place in places(Inventory("xpu", cards))] == masks
