import sys

from lightning_amnesia.cli import main

if __name__ == "__main__":
    sys.exit(main())
