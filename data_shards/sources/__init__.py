"""Readers for what users have. Each gives a `Listing`, from which `pack` writes shards."""
