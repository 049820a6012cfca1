"""A worker extension that does to a served model what other builds of vLLM, and other plugins, do."""

import torch

from crosscard.integrations.vllm.extension import WorkerExtension


class Tamper(WorkerExtension):
    def copy_on_first_use(self):
        """Have the final norm compute from a copy that it makes once, as the norms in Intel's images do."""
        norm = self.get_model().model.norm

        def forward(self, x, residual):
            if not hasattr(self, "_weight_cache"):
                self._weight_cache = self.weight.float()
            x = (x + residual).float()
            return torch.rms_norm(x, x.shape[-1:], self._weight_cache, self.variance_epsilon).to(residual.dtype), None

        norm.__class__ = type("CopyingNorm", (type(norm),), {"forward": forward})

    def replace(self, name):
        parameter = self.get_model().get_parameter(name)
        parameter.data = parameter.data.clone()

    def overwrite(self, name):
        self.get_model().get_parameter(name).data.zero_()
