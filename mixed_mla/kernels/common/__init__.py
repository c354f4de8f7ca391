"""What every main loop shares."""
