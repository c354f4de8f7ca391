"""The main loop for CDNA 4: the MI350X and MI355X."""
