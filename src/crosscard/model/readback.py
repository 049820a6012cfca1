"""Reads a server's live weights as checksums, to compare them with a checkpoint's. It writes nothing."""

import torch

from crosscard.model.fit import Fit
from crosscard.model.places import live_tensors, same_layout
from crosscard.policy.reading import Reading, digest


def read_back(model: torch.nn.Module, fit: Fit) -> list[Reading]:
    """A reading for each copy that the model's loader would make of the tensors in `fit`."""
    trace, live = fit.trace, live_tensors(model)
    readings = [Reading(name) for name in sorted({*trace.transformed, *trace.quantised})]
    quantised = trace.quantised_layers()
    for name, source, parameter, destination in dict.fromkeys(trace.copies):
        held = live.get(parameter)
        if held is None or parameter in trace.rewritten or not same_layout(held, trace.layout[parameter]):
            readings.append(Reading(name))
        elif all(source.shape):
            layer, _, own = parameter.rpartition(".")
            found, recoded = digest(destination.within(held), held.dtype), layer in quantised and own != "bias"
            readings.append(Reading(name, str(held.dtype), *source, found, may_be_recoded=recoded))
    return readings


def gaps(fit: Fit) -> list[Reading]:
    """What only one of the two sides has."""
    return [
        *(Reading(spec.name, gap="unused") for spec in fit.unused),
        *(Reading(name, gap="unfed") for name in fit.unfed),
        *(Reading(name, gap="left") for name in fit.left),
    ]
