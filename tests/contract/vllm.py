"""A vLLM server with the tests' probe, as `ServerContract` asks things of a server."""


class Observed:
    def __init__(self, served):
        self._served, self.model, self.generate = served, served.model, served.generate

    @property
    def paused(self):
        return self._served.paused

    @property
    def version(self):
        return self._served.get("/weight_info")["weight_version"]

    @property
    def running(self):
        return self._served.metric("num_requests_running")

    def ask_to_resume(self):
        self._served.post("/resume")

    def clear_cache(self):
        assert self._served.post("/reset_prefix_cache")["success"]

    def complete(self, body, headers=None):
        return self._served.complete(body, headers)

    def spoil(self):
        self._served.rpc("flip_bit", "model.norm.weight")

    def holds(self, checkpoint):
        return not any(self._served.rpc("differences_from", str(checkpoint)))
