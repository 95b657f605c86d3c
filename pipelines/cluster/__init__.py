"""The Ray cluster: connecting to it, checking its nodes, placing work on them and hearing from that work."""
