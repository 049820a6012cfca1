"""PEFT models as weights: their adapters alone, or merged into the base."""
