"""A language model in plain torch, and a server of it in this process. All between the two is real."""

import random
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch import nn

from crosscard.model.target import ModelTarget
from crosscard.policy.served import ServedModel
from crosscard.policy.settings import settings_of
from crosscard.protocol import Decoded
from crosscard.server.worker import Worker
from crosscard.trainer import sync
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


class DescribingWorker(Worker):
    def _describe(self):
        target, model = self.target, self.target._model
        noise = torch.finfo(next(model.parameters()).dtype).eps / 2
        return ServedModel(
            settings_of(model.config), noise, target.ties_output_layer(), target.ties, target.spare, target.buffers
        )


class Server(servers.Server):
    """Also its model's `Loader`."""

    obstacle = None
    holds_last_shard = True
    decoding_error = 0.0

    def __init__(self, model):
        self.model, self.target = model, ModelTarget(model, torch.device("cpu"), self)
        super().__init__("toy")

    def _start(self):
        self.engine = servers.Engine(DescribingWorker(self.target))

    def as_created(self):
        return nullcontext()

    def reload(self, tensors):
        self.model.load_weights(tensors)

    def generate(self, call):
        if not call.count:
            self.step("score")
            return Decoded(call.prompt[1:], scores(self.model, call.prompt).tolist())
        tokens = random.Random(call.seed).choices(range(64), k=call.count)
        found = scores(self.model, [*call.prompt, *tokens])[-call.count :]
        return Decoded(tokens, (self.decoding_error + found).tolist())

    def runs(self, model):
        return torch.allclose(scores(self.model), scores(model), atol=1e-5)


class Sync(sync.Sync):
    def __init__(self, server, **options):
        self._toy = server
        super().__init__("toy", delta=True, **options)

    def _server(self, url, timeout, api_key):
        return self._toy
