"""Reading images, videos, labels and results."""
