"""The pass that finds how a model's inputs can be padded, and proves that this changes no output."""
