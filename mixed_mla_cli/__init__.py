"""The `mixed-mla` command."""
