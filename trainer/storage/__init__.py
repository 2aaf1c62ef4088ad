"""What a run keeps on the disk: its folder, its checkpoints' files and its model."""
