"""The main loop for the H100 and H200."""
