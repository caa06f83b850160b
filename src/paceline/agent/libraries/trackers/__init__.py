"""Has one training keep one run in W&B, MLflow and TensorBoard, over all its attempts."""
