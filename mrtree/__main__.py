"""`python -m mrtree`."""

from mrtree.cli import main

if __name__ == "__main__":
    main()
