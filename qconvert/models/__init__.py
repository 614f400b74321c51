"""What qconvert knows of models: one file for each family, and the blocks that they share."""
