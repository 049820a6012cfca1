"""A language model in plain torch, and a server of it in this process. All between the two is real."""

import random
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch import nn

from crosscard.model.target import ModelTarget
from crosscard.policy.served import ServedModel
from crosscard.policy.settings import settings_of
from crosscard.protocol import Decoded
from crosscard.server.worker import WorkerReceiver
from crosscard.trainer.client import ServerSync
from tests.serving import servers

TOKENS = list(range(20, 40))


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(16))

    def forward(self, x):
        return x * self.scale()

    def scale(self):
        return self.weight


class Toy(nn.Module):
    def __init__(self, tied=False, norm=Norm, vocabulary=64, **config):
        super().__init__()
        self.config = SimpleNamespace(**{"vocab_size": vocabulary, "rope_theta": 1e4} | config)
        self.embed, self.mix, self.norm = nn.Embedding(vocabulary, 16), nn.Linear(16, 16), norm()
        self.dropout, self.lm_head = nn.Dropout(0.5), nn.Linear(16, vocabulary, bias=False)
        self.register_buffer("shift", torch.randn(16))
        if tied:
            self.lm_head.weight = self.embed.weight

    def get_input_embeddings(self):
        return self.embed

    def get_output_embeddings(self):
        return self.lm_head

    def forward(self, input_ids, use_cache=None):
        return self.lm_head(self.dropout(self.norm(self.mix(self.embed(input_ids)) + self.shift)))

    def load_weights(self, weights):
        for name, tensor in weights:
            place = self.state_dict(keep_vars=True)[name]
            if not (name == "lm_head.weight" and place is self.embed.weight):
                load(place, tensor)


def load(place, tensor):
    assert place.shape == tensor.shape
    place.data.copy_(tensor)


class Multimodal(nn.Module):
    def __init__(self, tower=True):
        super().__init__()
        self.language_model, self.visual = Toy(), nn.Linear(4, 4) if tower else nn.Identity()
        self.config = self.language_model.config

    def forward(self, input_ids):
        return self.language_model(input_ids)

    def load_weights(self, weights):
        own = self.state_dict(keep_vars=True)
        for name, tensor in weights:
            if name in own or not name.startswith("visual."):
                load(own[name], tensor)


def step(model, size=0.3):
    with torch.no_grad():
        for tensor in {id(each): each for each in model.state_dict(keep_vars=True).values()}.values():
            tensor.view(-1)[::7] += size


def scores(model, tokens=TOKENS):
    training = model.training
    with torch.inference_mode():
        ids = torch.tensor(tokens)
        found = model.eval()(ids[None])[0, :-1].float().log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    model.train(training)
    return found


class Server(servers.Server):
    """Also its model's `Loader`."""

    obstacle = None
    holds_last_shard = True
    context, decoding_error = 128, 0.0

    def __init__(self, model):
        super().__init__("toy")
        self.model, self.target = model, ModelTarget(model, torch.device("cpu"), self)
        self.receiver = WorkerReceiver(self.target, "unused.sock")
        self._busy = threading.Lock()

    def _request(self, name, action=None):
        with self._busy if action else nullcontext():  # a worker takes one call at a time
            super()._request(name, action)

    def as_created(self):
        return nullcontext()

    def reload(self, tensors):
        self.model.load_weights(tensors)

    def prepare(self, request, timeout):
        super().prepare(request, timeout)
        noise, target = torch.finfo(next(self.model.parameters()).dtype).eps / 2, self.target
        return ServedModel(
            settings_of(self.model.config), noise, target.ties_output_layer(), target.ties, target.spare, target.buffers
        )

    def policy_name(self):
        return None

    def score(self, tokens, adapter):
        self._request("score")
        return scores(self.model, tokens).tolist()

    def decode(self, prompt, count, adapter, seed):
        tokens = random.Random(seed).choices(range(64), k=count)
        return Decoded(tokens, (self.decoding_error + scores(self.model, [*prompt, *tokens])[-count:]).tolist())

    def halt(self, why):
        self.receiver.condemn(why)
        self.pause("abort")

    def runs(self, model):
        return torch.allclose(scores(self.model), scores(model), atol=1e-5)


class Sync(ServerSync):
    def __init__(self, server, **options):
        self._server = server
        super().__init__("toy", delta=True, **options)

    def _control(self, url, timeout):
        return self._server
