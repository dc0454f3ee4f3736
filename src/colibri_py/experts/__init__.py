"""Which routed expert is where: all in memory, or streamed from disk through a cache."""
