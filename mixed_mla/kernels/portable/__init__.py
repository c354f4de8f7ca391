"""The main loop for every GPU and Triton's interpreter."""
