"""Where logged values go: JSONL, TensorBoard, W&B and the console, behind one buffer."""
