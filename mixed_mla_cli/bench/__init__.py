"""What `bench` times, how it times it, and its reports."""
