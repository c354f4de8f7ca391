import sys

from mixed_mla_cli.main import main

if __name__ == "__main__":
    sys.exit(main())
