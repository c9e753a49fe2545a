import sys

from fastdet.cli import main

sys.exit(main())
