"""What a run keeps on storage: its folder, its checkpoints, and how far they say it has got."""
