"""`python -m fastdet.demo`: checks the installed kernels against their twins, and times them."""

from fastdet.demo.command import main

__all__ = ["main"]
