"""What an op and its reference share: the checks of their arguments, and their result types."""
