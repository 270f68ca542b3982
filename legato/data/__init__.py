"""What users hold, as batches for a model: arrays, tables, texts, images and streams."""
