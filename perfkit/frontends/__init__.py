"""Other ways to state a problem or a variant, such as a PyTorch function to be compiled."""
