"""The parts of scripts/check-gpu. They import neither torch nor fastdet, which only the steps' processes load."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
