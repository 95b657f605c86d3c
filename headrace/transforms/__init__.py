"""The `Transform` part: a function of a sample or a batch, and the fingerprint by which a resume knows it again."""
