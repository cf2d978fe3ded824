"""What a step costs, and the precision and micro-batch that follow from it."""
