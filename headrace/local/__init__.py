"""The local engine: builds a rank's batches ahead of it, on this machine's threads or processes, with no Ray."""
