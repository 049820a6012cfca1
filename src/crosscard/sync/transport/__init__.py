"""Transports carry frames' bytes: through shared memory, or through a torch.distributed group."""
