"""The augmentation plan, and the loaders that apply it."""
