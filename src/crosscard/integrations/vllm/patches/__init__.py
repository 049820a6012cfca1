"""The code of crosscard's patches of vLLM. `integrations/patch_table.py` lists them, with their reasons."""
