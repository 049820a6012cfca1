"""The demo's training loop."""

from dataclasses import dataclass
from statistics import mean

import torch

from crosscard import Report, Sender
from crosscard.demo import policy
from crosscard.demo.sampler import Sampler
from crosscard.errors import ChecksumError


@dataclass(frozen=True)
class Sync:
    """One finished sync, as the demo shows it."""

    report: Report
    pause: float
    fingerprint: str
    """Of the weights that both processes were found to hold."""


class Trainer:
    """The demo's learning side: it trains on the sampler's text and sends it the weights."""

    def __init__(self, name: str, device_type: str, sender: Sender, sampler: Sampler) -> None:
        self.model, self._tokenizer = policy.load(name, torch.float32, device_type)
        self._optimizer = torch.optim.AdamW(
            self.model.parameters(), lr=policy.LEARNING_RATE, weight_decay=0, fused=True
        )
        self._prompt = self._tokenizer.encode(policy.PROMPT)
        self._sender = sender
        self._sampler = sampler

    def step(self) -> tuple[float, str]:
        """Learns from one group of the sampler's answers. Returns their mean reward and the best of them."""
        samples = self._sampler.call("sample", self._prompt)
        texts = self._tokenizer.batch_decode(samples, skip_special_tokens=True)
        rewards = [policy.reward(text) for text in texts]
        policy.learn(self.model, self._optimizer, self._prompt, samples, rewards)
        return mean(rewards), max(texts, key=policy.reward)

    def sync(self) -> Sync:
        self._sampler.start("receive")
        report = self._sender.send(self.model)
        pause = self._sampler.result()
        return Sync(report, pause, self.check())

    def check(self) -> str:
        self._sampler.start("fingerprint")
        ours, theirs = policy.fingerprint(self.model), self._sampler.result()
        if ours != theirs:
            raise ChecksumError(
                f"the sampler's weights (SHA-256 {theirs[:16]}) differ from the trainer's ({ours[:16]}) after a sync. "
                "Please report this, with the output of `crosscard doctor --report report.md`."
            )
        return ours
